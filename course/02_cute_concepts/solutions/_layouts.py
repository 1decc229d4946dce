"""Reading a learner's layout."""

from tensor_layouts import Layout, size

from fa_kernels.teach import checks, cute


def read(text, name):
    if text == "":
        raise NotImplementedError
    try:
        layout = text if isinstance(text, Layout) else cute.parse(text)
    except cute.LayoutSyntaxError as error:
        raise checks.Mistake(f"{name} is not a layout:\n{error}") from None
    checks.require(isinstance(layout, Layout), f"{name} needs no swizzle: give shape:stride.")
    return layout


def extents(shape):
    """The size of each top-level mode."""
    return tuple(map(size, shape)) if isinstance(shape, tuple) else (shape,)
