"""What passes work with: MLIR's bindings, the loop form, analyses of that form, and the notion of a stage."""
