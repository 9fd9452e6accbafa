"""The KV cache's bookkeeping: how many pages there are, and which sequence holds which."""
