"""Commands that deploy apps and steer them."""
