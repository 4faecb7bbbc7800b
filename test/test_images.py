import contextlib
import struct
import sys
import zlib
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from recordings import make_image

from dmsr_ros.bags.reader import BagReader
from dmsr_ros.transport.images import decode_depth, decode_rgb

COLOUR = np.array([200, 100, 30], np.uint8)
RGB = np.tile(COLOUR, (8, 12, 1))
Y, U, V = 121, 82, 177  # of COLOUR, in BT.601
DEPTH = np.random.default_rng(0).choice([0, 0, 700, 701, 9000, 65535], (9, 13)).astype(np.uint16)


def generate_encodings():
    for bits, kind, gain in ((8, np.uint8, 1), (16, np.uint16, 257)):
        rgb = RGB.astype(kind) * gain
        yield f"rgb{bits}", rgb
        yield f"bgr{bits}", rgb[..., ::-1]
        yield f"{bits}UC3", rgb[..., ::-1]
        yield f"rgba{bits}", rgb[..., [0, 1, 2, 0]]
        yield f"bgra{bits}", rgb[..., [2, 1, 0, 0]]
        for pattern in ("rggb", "bggr", "gbrg", "grbg"):
            cell = rgb[0, 0, ["rgb".index(letter) for letter in pattern]].reshape(2, 2)
            yield f"bayer_{pattern}{bits}", np.tile(cell, (4, 6))
    for names, cell in (("yuv422 uyvy", [U, Y, V, Y]), ("yuv422_yuy2 yuyv", [Y, U, Y, V])):
        for name in names.split():
            yield name, np.tile(np.uint8(cell), (8, 6)).reshape(8, 12, 2)


def make_compressed(image_format, data):
    return SimpleNamespace(format=image_format, data=data)


def encode_png(pixels):
    return cv2.imencode(".png", pixels)[1].tobytes()


def encode_rvl(depth):
    nibbles, values, previous = [], depth.astype(np.int16).ravel().tolist(), 0

    def write_varint(number):
        while number > 7:
            nibbles.append(number & 7 | 8)
            number >>= 3
        nibbles.append(number)

    while values:
        zeros = next((i for i, value in enumerate(values) if value), len(values))
        count = [*values[zeros:], 0].index(0)
        write_varint(zeros)
        write_varint(count)
        for value in values[zeros : zeros + count]:
            write_varint((value - previous) << 1 ^ (value - previous) >> 31)
            previous = value
        values = values[zeros + count :]
    words = np.reshape(nibbles + [0] * (-len(nibbles) % 8), (-1, 8)) << np.arange(28, -1, -4)
    return struct.pack("<II", *depth.shape[::-1]) + words.sum(1).astype("<u4").tobytes()


@pytest.mark.parametrize(("encoding", "pixels"), dict(generate_encodings()).items())
@pytest.mark.parametrize(("padding", "order"), [(0, "<"), (5, ">")])
def test_colour_encodings(encoding, pixels, padding, order):
    message = make_image(pixels.astype(pixels.dtype.newbyteorder(order)), encoding, padding=padding)
    np.testing.assert_allclose(decode_rgb(replace(message, is_bigendian=order == ">")), RGB, atol=2)


@pytest.mark.parametrize(
    ("encoding", "chroma"), [("nv12", [U, V] * 24), ("nv21", [V, U] * 24), ("nv24", [U, V] * 96)]
)
def test_planar_encodings(encoding, chroma):
    message = replace(make_image(RGB[..., 0], encoding), data=np.uint8([Y] * 96 + chroma))
    np.testing.assert_allclose(decode_rgb(message), RGB, atol=2)


def test_twelve_bit_grey_is_not_black():
    assert decode_rgb(make_image(np.full((4, 4), 4095, np.uint16), "mono16")).min() == 255


def test_other_encodings_go_to_cv_bridge(monkeypatch):
    """Against a fake: this checks only how it is called."""
    bridge = SimpleNamespace(imgmsg_to_cv2=lambda message, encoding: {"rgb8": RGB}[encoding])
    monkeypatch.setitem(sys.modules, "cv_bridge", SimpleNamespace(CvBridge=lambda: bridge))
    assert decode_rgb(make_image(RGB, "8SC3")) is RGB
    monkeypatch.setitem(sys.modules, "cv_bridge", None)
    with pytest.raises(ValueError, match="8SC3"):
        decode_rgb(make_image(RGB, "8SC3"))


@pytest.mark.parametrize(
    ("encoding", "kind"), [("16UC1", ">u2"), ("mono16", "<u2"), ("32FC1", ">f4")]
)
def test_depth_honours_step_and_byte_order(encoding, kind):
    message = replace(
        make_image(DEPTH.astype(kind), encoding, padding=3), is_bigendian=kind[0] == ">"
    )
    np.testing.assert_array_equal(decode_depth(message), DEPTH)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"step": 3}, "step"),
        ({"height": 10}, "bytes"),
        ({"width": 0}, "empty"),
        ({"height": 10**6}, "limit"),
        ({"encoding": "rgb8"}, "not depth"),
    ],
)
def test_malformed_images_name_their_cause(change, cause):
    with pytest.raises(ValueError, match=cause):
        decode_depth(replace(make_image(DEPTH, "16UC1"), **change))


@pytest.mark.parametrize("image_format", ["rgb8; jpeg compressed bgr8", "jpeg"])
def test_compressed_colour(image_format):
    message = make_compressed(image_format, cv2.imencode(".jpg", RGB[..., ::-1])[1])
    np.testing.assert_allclose(decode_rgb(message), RGB, atol=3)


@pytest.mark.parametrize(
    "message",
    [
        make_compressed("16UC1; compressedDepth", bytes(12) + encode_png(DEPTH)),
        make_compressed("16UC1; compressedDepth png", bytes(12) + encode_png(DEPTH)),
        make_compressed("mono16;compressedDepth rvl", bytes(12) + encode_rvl(DEPTH)),
        make_compressed("16UC1; png compressed", encode_png(DEPTH)),
    ],
)
def test_compressed_depth(message):
    np.testing.assert_array_equal(decode_depth(message), DEPTH)


@pytest.mark.parametrize("codec", [encode_png, encode_rvl])
def test_inverse_depth(codec):
    a, b = 10100, 1 - 10100 / 10
    stored = np.uint16([[0, round(a / 2 + b), round(a / 0.5 + b)]])
    message = make_compressed(
        f"32FC1; compressedDepth {codec.__name__[-3:]}",
        struct.pack("<iff", 0, a, b) + codec(stored),
    )
    np.testing.assert_allclose(decode_depth(message), [[np.nan, 2, 0.5]], rtol=1e-4)


def test_jpeg_depth_is_refused_naming_the_topic_to_use():
    with pytest.raises(ValueError, match="/compressedDepth"):
        decode_depth(make_compressed("16UC1; jpeg compressed", cv2.imencode(".jpg", RGB)[1]))


@pytest.mark.parametrize("side", [9000, 60000])
def test_a_huge_claimed_size_is_refused(side):
    data = bytearray(encode_png(DEPTH))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    for payload in (data, struct.pack("<II", side, side)):
        with pytest.raises(ValueError, match="limit"):
            decode_depth(make_compressed("16UC1; compressedDepth", bytes(12) + payload))


@pytest.mark.parametrize(
    "image_format", ["16UC1; compressedDepth rvl", "32FC1; compressedDepth rvl"]
)
def test_damaged_depth_raises_nothing_but_value_error(image_format):
    rng, valid_data, outcomes = (
        np.random.default_rng(0),
        struct.pack("<iff", 0, 1e4, -1e3) + encode_rvl(DEPTH),
        [],
    )
    for _ in range(2000):
        data = np.frombuffer(valid_data, np.uint8)[
            : rng.choice([len(valid_data), rng.integers(1, len(valid_data))])
        ].copy()
        data[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        with contextlib.suppress(ValueError):
            outcomes.append(decode_depth(make_compressed(image_format, data)).ndim)
    assert 0 < len(outcomes) < 2000
    assert set(outcomes) == {2}


def test_spot_compressed_depth_equals_its_raw_depth(data):
    with (
        BagReader(data / "bags/spot_raw.bag") as raw,
        BagReader(data / "bags/spot_compressedDepth.bag") as compressed_bag,
    ):
        assert compressed_bag.topics
        for topic, _, message in compressed_bag.read_messages(compressed_bag.topics):
            original = raw.read_first_message(topic.removesuffix("/compressedDepth"))
            np.testing.assert_array_equal(decode_depth(message), decode_depth(original))


@pytest.mark.parametrize("extension", [".jpg", ".png"])
@pytest.mark.parametrize("encoding", ["yuv422", "rgb8", "mjpeg"])
@pytest.mark.parametrize("padded_length", [0, 4000])
def test_file_payload_in_a_raw_image_is_decoded(extension, encoding, padded_length):
    payload = cv2.imencode(extension, RGB[..., ::-1])[1].tobytes().ljust(padded_length, b"\0")
    message = replace(make_image(RGB, encoding), data=np.frombuffer(payload, np.uint8))
    np.testing.assert_allclose(decode_rgb(message), RGB, atol=3)


def test_raw_pixels_that_start_like_a_jpeg_stay_raw():
    pixels = np.tile(np.uint8([255, 216, 255]), (8, 12, 1))
    np.testing.assert_array_equal(decode_rgb(make_image(pixels, "rgb8")), pixels)
