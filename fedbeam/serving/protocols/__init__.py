"""The protocols that the server speaks. Each gives its routes, and checks its own API key."""
