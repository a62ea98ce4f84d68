"""A private Redis and workers, and the supervisor that ends them."""
