"""The routed experts: the interface that the model sees, and the shards that run them."""
