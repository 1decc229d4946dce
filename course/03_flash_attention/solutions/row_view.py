def row_view(down, across):
    return f"((2,{down}),(2,{across})):((2,4),(1,{4 * down}))"
