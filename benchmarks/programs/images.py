"""Image processing: filters, color, geometry and statistics."""

import numpy as np

import texpr as tx
from benchmarks.programs.definitions import define_filter, define_image_windows
from benchmarks.programs.program import Program, sample_integers, sample_normal, sample_uniform
from texpr import ops

GRAY_IMAGE, COLOR_IMAGE, FLOAT_IMAGE = (
    sample_integers(1080, 1920),
    sample_integers(1080, 1920, 3),
    sample_uniform(1080, 1920),
)
SOBEL_WEIGHTS = np.float32([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])


def define_gray(image):
    blue, green, red = (image[..., channel].astype("int32") for channel in range(3))
    return (blue * 1868 + green * 9617 + red * 4899 + 8192 >> 14).astype("uint8")


def define_gradient_magnitude(image):
    dx, dy = (define_filter(image, tx.constant(weights)) for weights in (SOBEL_WEIGHTS, SOBEL_WEIGHTS.T))
    return tx.sqrt(dx * dx + dy * dy)


def compute_gradient_magnitude(cv2, image):
    return cv2.magnitude(*(cv2.Sobel(image, -1, *order, borderType=cv2.BORDER_REPLICATE) for order in ((1, 0), (0, 1))))


def define_harris_response(image):
    dx, dy = (define_filter(image, tx.constant(weights / 12)) for weights in (SOBEL_WEIGHTS, SOBEL_WEIGHTS.T))
    xx, xy, yy = (ops.sum(define_image_windows(product, 3), (-2, -1)) for product in (dx * dx, dx * dy, dy * dy))
    return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2


def define_box_blur(image, size):
    sums = ops.sum(define_image_windows(image, size), (-2, -1), dtype="int32")
    return ((sums + size * size // 2) // (size * size)).astype("uint8")


def define_equalization(image):
    cumulative_counts = ops.cumsum(ops.bincount(image, 256))
    scale = 255 / (cumulative_counts[-1] - cumulative_counts[0])
    return ops.take(tx.round((cumulative_counts - cumulative_counts[0]) * scale).astype("uint8"), image)


def define_half_size(image):
    height, width, _ = image.shape
    return (ops.sum(image.reshape(height // 2, 2, width // 2, 2, 3), (1, 3), dtype="uint16") + 2 >> 2).astype("uint8")


def define_remap(image, x_map, y_map):
    def compute_pixel(i, j):
        x, y = x_map[i, j], y_map[i, j]
        column, row = tx.clip(x.astype("int32"), 0, 1918), tx.clip(y.astype("int32"), 0, 1078)
        x_fraction, y_fraction = x - column.astype("float32"), y - row.astype("float32")
        top, bottom = (image[r, column] * (1 - x_fraction) + image[r, column + 1] * x_fraction for r in (row, row + 1))
        return top * (1 - y_fraction) + bottom * y_fraction

    return tx.compute(x_map.shape, compute_pixel)


def create_warp_map(axis):
    coordinates = np.indices((1080, 1920), "float32")
    return lambda rng: 0.9 * coordinates[axis] + 0.04 * coordinates[1 - axis]


def define_bilateral_filter(image):
    offsets = np.indices((5, 5)) - 2
    distances = (offsets**2).sum(0)
    windows = define_image_windows(image, 5)
    weights = tx.exp((windows - image[..., None, None]) ** 2 * -2) * np.float32(
        np.exp(-distances / 8) * (distances <= 4)
    )
    return ops.sum(weights * windows, (-2, -1)) / ops.sum(weights, (-2, -1))


def define_template_match(image, template):
    dy, dx = (tx.reduce_axis(extent) for extent in template.shape)
    shape = [extent - size + 1 for extent, size in zip(image.shape, template.shape)]
    return tx.compute(shape, lambda y, x: tx.sum((image[y + dy, x + dx] - template[dy, dx]) ** 2, [dy, dx]))


def define_median(image, size):
    return ops.median(define_image_windows(image, size), (-2, -1)).astype(image.dtype)


PROGRAMS = [
    Program(
        "color to gray",
        [COLOR_IMAGE],
        define_gray,
        opencv=lambda cv2, image: cv2.cvtColor(image, cv2.COLOR_BGR2GRAY),
        tolerance=0.005,
    ),
    Program(
        "BGR to RGB",
        [COLOR_IMAGE],
        lambda image: image[..., ::-1],
        opencv=lambda cv2, image: cv2.cvtColor(image, cv2.COLOR_BGR2RGB),
    ),
    Program("Sobel magnitude", [FLOAT_IMAGE], define_gradient_magnitude, opencv=compute_gradient_magnitude),
    Program(
        "Harris response",
        [FLOAT_IMAGE],
        define_harris_response,
        opencv=lambda cv2, image: cv2.cornerHarris(image, 3, 3, 0.04, borderType=cv2.BORDER_REPLICATE),
    ),
    Program(
        "9x9 box blur, color",
        [COLOR_IMAGE],
        lambda image: define_box_blur(image, 9),
        opencv=lambda cv2, image: cv2.blur(image, (9, 9), borderType=cv2.BORDER_REPLICATE),
        tolerance=0.01,
    ),
    Program(
        "7x7 general filter",
        [FLOAT_IMAGE, sample_normal(7, 7)],
        define_filter,
        opencv=lambda cv2, image, weights: cv2.filter2D(image, -1, weights, borderType=cv2.BORDER_REPLICATE),
    ),
    Program(
        "3x3 median, color",
        [COLOR_IMAGE],
        lambda image: define_median(image, 3),
        opencv=lambda cv2, image: cv2.medianBlur(image, 3),
    ),
    Program(
        "5x5 median, float32",
        [FLOAT_IMAGE],
        lambda image: define_median(image, 5),
        opencv=lambda cv2, image: cv2.medianBlur(image, 5),
    ),
    Program(
        "5x5 erosion, color",
        [COLOR_IMAGE],
        lambda image: ops.min(define_image_windows(image, 5), (-2, -1)),
        opencv=lambda cv2, image: cv2.erode(image, np.ones((5, 5), "uint8")),
    ),
    Program(
        "integral image",
        [GRAY_IMAGE],
        lambda image: ops.cumsum(ops.cumsum(image, 1, "int32"), 0, "int32"),
        opencv=lambda cv2, image: cv2.integral(image)[1:, 1:],
        tolerance=0,
    ),
    Program(
        "histogram equalization",
        [GRAY_IMAGE],
        define_equalization,
        opencv=lambda cv2, image: cv2.equalizeHist(image),
        tolerance=0.005,
    ),
    Program(
        "lookup table, color",
        [COLOR_IMAGE, sample_integers(256)],
        lambda image, table: ops.take(table, image),
        opencv=lambda cv2, image, table: cv2.LUT(image, table),
    ),
    Program(
        "half-size, color",
        [COLOR_IMAGE],
        define_half_size,
        opencv=lambda cv2, image: cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA),
        tolerance=0.005,
    ),
    Program(
        "rotation by 90 degrees, color",
        [COLOR_IMAGE],
        lambda image: ops.transpose(image[::-1], (1, 0, 2)),
        opencv=lambda cv2, image: cv2.rotate(image, cv2.ROTATE_90_CLOCKWISE),
    ),
    Program(
        "bilinear remap",
        [FLOAT_IMAGE, create_warp_map(1), create_warp_map(0)],
        define_remap,
        opencv=lambda cv2, image, x_map, y_map: cv2.remap(image, x_map, y_map, cv2.INTER_LINEAR),
        tolerance=0.04,  # OpenCV may round coordinates to 1/32 of a pixel.
    ),
    Program(
        "weighted blend, color",
        [COLOR_IMAGE] * 2,
        lambda a, b: tx.round(a * 0.3 + b * 0.7).astype("uint8"),
        opencv=lambda cv2, a, b: cv2.addWeighted(a, 0.3, b, 0.7, 0),
        tolerance=0.005,
    ),
    Program(
        "adaptive threshold, 15x15",
        [GRAY_IMAGE],
        lambda image: (image.astype("int16") + 2 > define_box_blur(image, 15)).astype("uint8"),
        opencv=lambda cv2, image: cv2.adaptiveThreshold(image, 1, cv2.ADAPTIVE_THRESH_MEAN_C, cv2.THRESH_BINARY, 15, 2),
    ),
    Program(
        "5x5 bilateral filter",
        [FLOAT_IMAGE],
        define_bilateral_filter,
        opencv=lambda cv2, image: cv2.bilateralFilter(image, 5, 0.5, 2, borderType=cv2.BORDER_REPLICATE),
        tolerance=1e-3,
    ),
    Program(
        "16x16 template match, 480x640",
        [sample_uniform(480, 640), sample_uniform(16, 16)],
        define_template_match,
        opencv=lambda cv2, image, template: cv2.matchTemplate(image, template, cv2.TM_SQDIFF),
    ),
    Program(
        "mean and deviation of each channel",
        [COLOR_IMAGE],
        lambda image: (image.mean((0, 1)), ops.std(image, (0, 1))),
        opencv=lambda cv2, image: [statistic[:, 0] for statistic in cv2.meanStdDev(image)],
    ),
]
