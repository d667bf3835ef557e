"""Tables and files made from stores and models."""
