"""Analytics: what a query plan asks for, and the grouping, bounding and release of its rows."""
