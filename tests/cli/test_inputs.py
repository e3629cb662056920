"""Models, images and arrays."""

import struct
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

from quantizer import DataError, FormatError, OptionError
from quantizer.cli.config import ImageSettings
from quantizer.cli.data import Dataset
from quantizer.cli.images import Preprocessing
from quantizer.cli.input_files import DataFiles
from quantizer.cli.models import LoadedModel, load_model

RAW = ImageSettings(resize=False, mean=[0], std=[1])
ANY_MODEL = LoadedModel(torch.nn.Identity())


def read_batches(path, settings=RAW, samples=None, size=4, shard=(0, 1)):
    dataset = Dataset(DataFiles(Path(path)), settings, ANY_MODEL, samples, size)
    return list(dataset.read_batches(dataset.indices[shard[0] :: shard[1]]))


def test_directory_with_mixed_formats_and_ignored_files(tmp_path):
    for directory in ("sub/deeper", ".thumbnails", "__MACOSX"):
        (tmp_path / directory).mkdir(parents=True)
    grey = Image.new("RGB", (6, 4), (128, 128, 128))
    for mode, name in (("RGB", "A.JPG"), ("L", "grey.png"), ("CMYK", "sub/cmyk.jpeg"), ("RGBA", "sub/deeper/a.PNG")):
        grey.convert(mode).save(tmp_path / name)
    grey.quantize().save(tmp_path / "palette.png", transparency=b"\x80")
    Image.fromarray(np.full((4, 6), 128 * 257, np.uint16)).save(tmp_path / "deep.png")
    for ignored in ("notes.txt", "Thumbs.db", "._A.JPG", ".thumbnails/x.jpg", "__MACOSX/y.jpg", "cache.npy"):
        (tmp_path / ignored).write_text("no image")
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    images = torch.cat(read_batches(tmp_path))
    assert images.shape == (6, 3, 4, 6)
    assert torch.allclose(images, torch.tensor(128 / 255), atol=0.01)
    assert "3 other files ignored" in str(Dataset(DataFiles(tmp_path), RAW, ANY_MODEL, None, 4))


def test_exif_rotation_is_applied(tmp_path):
    upright = Image.fromarray(np.arange(24, dtype=np.uint8).reshape(4, 6))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.save(tmp_path / "a.png")
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "b.png", exif=exif)
    [batch] = read_batches(tmp_path)
    assert torch.equal(batch[0], batch[1])


def test_images_of_several_sizes(tmp_path):
    for index, size in enumerate([(6, 4), (6, 4), (9, 9)]):
        Image.new("RGB", size, "white").save(tmp_path / f"{index}.png")
    assert [batch.shape for batch in read_batches(tmp_path)] == [(2, 3, 4, 6), (1, 3, 9, 9)]
    [batch] = read_batches(tmp_path, ImageSettings(shape=[1, 5, 7]))
    assert torch.equal(batch, torch.ones(3, 1, 5, 7))


def test_shards_cover_the_chosen_samples_once(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(7.0)[:, None])
    np.savez(tmp_path / "b.npz", np.arange(7.0, 12)[:, None])
    shards = [
        np.concatenate(read_batches(tmp_path, ImageSettings(), 6, 2, (rank, 2))).ravel().tolist() for rank in (0, 1)
    ]
    assert shards == [[0, 4, 8], [2, 6, 10]]


def test_array_file_with_one_sample(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((3, 4, 4)))
    assert [batch.shape for batch in read_batches(tmp_path, ImageSettings(shape=[3, 4, 4]))] == [(1, 3, 4, 4)]


def test_invalid_arrays_are_rejected(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}, {}]))
    np.savez(tmp_path / "objects.npz", np.array([{}, {}]))
    np.savez(tmp_path / "uneven.npz", a=np.zeros(2), b=np.zeros(3))
    np.save(tmp_path / "text.npy", np.array(["a"]))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "uneven.npz").read_bytes()[:90])
    for file in tmp_path.iterdir():
        with pytest.raises(DataError, match=file.name):
            read_batches(file, ImageSettings())


def test_checkpoint_formats(project):
    state = {name: tensor + 1 for name, tensor in load_model("nets.py:small", None).model.state_dict().items()}
    safetensors.torch.save_file(state, "w.safetensors")
    torch.save({"epoch": 3, "state_dict": {f"module.{name}": tensor for name, tensor in state.items()}}, "w.pth")
    for file in ("w.safetensors", "w.pth"):
        torch.testing.assert_close(dict(load_model("nets.py:small", Path(file)).model.state_dict()), state)
    with pytest.raises(FormatError, match="does not match"):
        load_model("nets.py:colours", Path("w.pth"))
    with pytest.raises(FormatError, match="--weights"):
        load_model("w.pth", None)
    torch.save(torch.nn.Linear(1, 1), "pickled.pth")
    with pytest.raises(FormatError, match="more than tensors"):
        load_model("nets.py:small", Path("pickled.pth"))
    Path("damaged.safetensors").write_text("no tensors")
    with pytest.raises(FormatError, match="damaged or unreadable"):
        load_model("nets.py:small", Path("damaged.safetensors"))


def test_checkpoint_in_the_old_format_is_rejected_with_a_conversion_that_works(project):
    state = load_model("nets.py:small", None).model.state_dict()
    torch.save(state, "old.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(FormatError, match=r"before PyTorch 1\.6") as raised:
        load_model("nets.py:small", Path("old.pth"))
    exec(str(raised.value).partition("convert it: ")[2][:-1], {"torch": torch, "OLD": "old.pth", "NEW": "new.pth"})
    torch.testing.assert_close(load_model("nets.py:small", Path("new.pth")).model.state_dict(), state)


def test_model_file_imports_sibling_modules(project):
    Path("code").mkdir()
    Path("code/quantizer_test_blocks.py").write_text("from torch.nn import Linear")
    Path("code/graph.py").write_text("from quantizer_test_blocks import Linear\nmodel = Linear(2, 5)")
    assert load_model("code/graph.py:model", None).model.out_features == 5


def test_timm_preprocessing_and_finetuned_weights(project):
    tuned = timm.create_model("test_resnet", num_classes=7)
    torch.save(tuned.state_dict(), "w.pth")
    loaded = load_model("timm/test_resnet", Path("w.pth"))
    assert loaded.model.num_classes == 7
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(tuned))
    file = Path("images/a_red/r0.png")
    assert torch.equal(Preprocessing(ImageSettings(), loaded.input_config)(file), transform(Image.open(file)))
    with pytest.raises(OptionError, match="Did you mean 'resnet18'"):
        load_model("resnet_18", None)


def write_png(path, pixels):
    """Pillow writes no 16-bit colour."""

    def pack_chunk(chunk_type, data):
        return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))

    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + pack_chunk(b"IHDR", header) + pack_chunk(b"IDAT", rows) + pack_chunk(b"IEND", b"")
    )


def write_tiff(path, pixels, **options):
    pytest.importorskip("tifffile").imwrite(path, pixels.squeeze(), **options)


def write_ppm(path, pixels):
    path.write_bytes(
        (b"P6" if pixels.shape[2] == 3 else b"P5") + b"\n# 8 bits?\n6 6 65535\n" + pixels.astype(">u2").tobytes()
    )


@pytest.mark.parametrize("resize", [False, True])
@pytest.mark.parametrize(
    ("name", "channels", "write"),
    [
        *(("a.png", channels, write_png) for channels in (1, 2, 3, 4)),
        *(("a.tif", channels, write_tiff) for channels in (1, 3)),
        *(("a.tif", channels, partial(write_tiff, byteorder=">")) for channels in (1, 3)),
        ("a.tif", 3, partial(write_tiff, compression="zlib")),
        (
            "a.tif",
            3,
            lambda path, x: write_tiff(path, x.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
        ),
        ("a.pgm", 1, write_ppm),
        ("a.ppm", 3, write_ppm),
    ],
)
def test_16_bit_images_keep_their_precision(name, channels, write, resize, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 4096, (6, 6, channels), dtype=np.uint16)  # a 12-bit sensor's
    write(tmp_path / name, pixels)
    (image,) = read_batches(tmp_path, ImageSettings([3, 6, 6], resize, mean=[0], std=[1]))[0]
    expected = pixels[..., :3] if channels > 2 else pixels[..., [0, 0, 0]]
    assert np.abs(image.permute(1, 2, 0).numpy() * 65535 - expected).max() < 0.01


@pytest.mark.parametrize("channels", [1, 3])
def test_16_bit_images_are_rotated_by_their_orientation_tag(channels, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 4096, (5, 6, channels), dtype=np.uint16)
    write_tiff(tmp_path / "a.tif", pixels)
    write_tiff(tmp_path / "b.tif", np.rot90(pixels), extratags=[(274, "H", 1, 6)])
    [batch] = read_batches(tmp_path)
    assert torch.equal(batch[0], batch[1])


def test_prefetching_is_ordered_and_bounded(tmp_path):
    for index in range(100):
        Image.new("L", (4, 4), index).save(tmp_path / f"{index:03}.png")
    consumed = []
    files = (consumed.append(file) or file for file in sorted(tmp_path.iterdir()))
    batches = Preprocessing(ImageSettings(shape=[1, 4, 4]), {}).read_batches(files, 2)
    first = next(batches)
    assert 10 < len(consumed) < 100
    assert (torch.cat([first, *batches])[:, 0, 0, 0] * 255).round().tolist() == list(range(100))
