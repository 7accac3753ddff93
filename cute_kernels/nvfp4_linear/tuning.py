from cute_kernels.nvfp4_linear.tile import ProductTile

MOST_ROWS = 320


def choose(rows, outputs, width, architecture, multiprocessors):
    if rows <= 8:
        return ProductTile(1 if rows == 1 else 8, 2, 1, 8, 1, 3, 1, 4096)
    if rows <= 16:
        return ProductTile(16, 2, 2, 4, 1, 3, 2, 4096)
    return ProductTile(64, 2, 4, 2, 1, 3, 4, 4096, True)
