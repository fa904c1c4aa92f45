"""The protocols that the server speaks. Each gives its routes, and `app` checks their API key."""
