"""The ops that torch itself picks or adds, so that two runs of one line may differ in them. By out-of-place stem."""

_PRODUCTS = {
    *("mm", "bmm", "addmm", "addbmm", "baddbmm", "_addmm_activation", "_foreach_mm", "_int_mm", "_grouped_mm"),
    *("_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"),
    *("smm", "hspmm", "sspaddmm", "sparse_sampled_addmm", "_sparse_mm", "_sparse_addmm", "_sparse_mm_reduce_impl"),
    *("_cslt_sparse_mm", "_sparse_semi_structured_mm", "_sparse_semi_structured_addmm"),
    *("_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu", "_weight_int4pack_mm_with_scales_and_zeros"),
    "_weight_int8pack_mm",
}
_COPIES = {
    *("clone", "_lazy_clone", "_foreach_clone", "_to_copy", "copy", "_foreach_copy", "_copy_from"),
    *("_copy_from_and_resize", "copy_sparse_to_sparse", "lift_fresh_copy"),
}
_VIEW_COPIES = {
    *("alias_copy", "as_strided_copy", "detach_copy", "diagonal_copy", "expand_copy", "narrow_copy", "permute_copy"),
    *("select_copy", "slice_copy", "split_copy", "split_with_sizes_copy", "squeeze_copy", "t_copy", "transpose_copy"),
    *("unbind_copy", "unfold_copy", "unsqueeze_copy", "view_copy", "view_as_complex_copy", "view_as_real_copy"),
    *("_conj_copy", "_neg_view_copy", "_reshape_copy", "_reshape_alias_copy"),
}
_ATTENTION = {
    *("scaled_dot_product_attention", "_scaled_dot_product_attention_math"),
    *("_scaled_dot_product_attention_math_for_mps", "_scaled_dot_product_cudnn_attention"),
    *("_scaled_dot_product_efficient_attention", "_scaled_dot_product_flash_attention"),
    *("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_fused_attention_overrideable"),
    *("_cudnn_attention_forward", "_efficient_attention_forward", "_flash_attention_forward"),
    *("_flash_attention_forward_no_dropout_inplace", "_native_multi_head_attention", "flex_attention"),
    *("_triton_multi_head_attention", "_triton_scaled_dot_attention"),
}
_RECURRENT = {
    *("_cudnn_rnn", "_cudnn_rnn_flatten_weight", "miopen_rnn", "mkldnn_rnn_layer"),
    *("rnn_relu", "rnn_relu_cell", "rnn_tanh", "rnn_tanh_cell"),
}
_SOFTMAXES = {
    *("softmax", "_softmax", "_safe_softmax", "_masked_softmax", "log_softmax", "_log_softmax"),
    *("_sparse_softmax", "_sparse_log_softmax", "_nested_tensor_softmax_with_shape"),
}
_FILLS = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *("zeros", "zeros_like", "new_zeros", "_new_zeros_with_same_feature_meta", "ones", "ones_like", "new_ones"),
    *("fill", "masked_fill"),
}

CHOSEN_BY_TORCH = frozenset(_PRODUCTS | _COPIES | _VIEW_COPIES | _ATTENTION | _RECURRENT | _SOFTMAXES | _FILLS)
"""Which of these run, and with which flags, depends on whether gradients are on or a cast is cached."""

BATCH_NORMS = frozenset(
    {
        *("batch_norm", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "_batch_norm_impl_index"),
        *("_native_batch_norm_legit", "_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training"),
        *("_batch_norm_with_update", "_batch_norm_with_update_functional", "_batch_norm_no_update"),
        *("batch_norm_stats", "batch_norm_update_stats", "batch_norm_elemt", "batch_norm_gather_stats"),
        "batch_norm_gather_stats_with_counts",
    }
)
"""Their momentum can come from a count of calls."""
