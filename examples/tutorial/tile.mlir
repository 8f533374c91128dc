!op = !transform.any_op

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !op) {
    %matmul = transform.structured.match ops{["linalg.matmul"]} in %root : (!op) -> !op

    // Blocks of C, which the threads share out.
    %block, %forall = transform.structured.tile_using_forall %matmul tile_sizes [128, 64] : (!op) -> (!op, !op)

    // A tile of C that stays in registers while the innermost loop steps through the depth.
    %tile, %i, %j, %k = transform.structured.tile_using_for %block tile_sizes [4, 64, 1]
        : (!op) -> (!op, !op, !op, !op)

    transform.structured.vectorize %tile : !op
    transform.yield
  }
}
