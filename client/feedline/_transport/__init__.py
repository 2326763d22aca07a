"""Carries requests to a pool of servers, and retries them."""
