"""OPC UA: browsing, subscribing and security."""
