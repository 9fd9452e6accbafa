"""The protocols: gRPC, and HTTP with OpenAI's routes. They only translate."""
