"""Which experts go where: pure functions from loads and stores to placements."""
