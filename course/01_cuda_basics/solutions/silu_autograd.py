def remember(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])


def backward(ctx, grad_out):
    (x,) = ctx.saved_tensors
    return silu_grad(x, grad_out)


silu.register_autograd(backward, setup_context=remember)
