"""What the legacy engine did. On JAX 0.7.2 these tests run on that engine, which checks them."""
