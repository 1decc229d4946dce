in_fa2 = {
    "combines a value over the four lanes that share a row": "quad_allreduce_",
    "updates the maximum, rescales O and exponentiates S": "softmax_rescale_o",
    "views the accumulator of P as an A operand": "convert_layout_acc_Aregs",
    "adds P V to O, with P in registers": "gemm_rs",
    "divides O by the sums and returns the LSE": "normalize_softmax_lse",
}
