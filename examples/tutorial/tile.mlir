!op = !transform.any_op

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !op) {
    %matmul = transform.structured.match ops{["linalg.matmul"]} in %root : (!op) -> !op

    // Bands of 32 rows, which the threads share out.
    %band, %forall = transform.structured.tile_using_forall %matmul tile_sizes [32, 0] : (!op) -> (!op, !op)

    // 16 rows of B at a time, which stay in the cache while the whole band uses them.
    %block, %depth = transform.structured.tile_using_for %band tile_sizes [0, 0, 16] : (!op) -> (!op, !op)

    // A tile of C that stays in registers while the innermost loop steps through those rows.
    %tile, %i, %j, %k = transform.structured.tile_using_for %block tile_sizes [4, 16, 1]
        : (!op) -> (!op, !op, !op, !op)

    transform.structured.vectorize %tile : !op
    transform.yield
  }
}
