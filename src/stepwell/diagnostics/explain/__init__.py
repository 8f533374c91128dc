"""One HTML page that shows what the compiler did with a model."""
