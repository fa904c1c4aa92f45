"""Each private name of another library that fedbeam uses. Each has a test."""
