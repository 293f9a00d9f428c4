"""The disk tier on a real file system that is smaller than `--disk-cache-gb`."""

import errno
import shutil

import pytest
import torch

from kvferry.kv_offload import disk as disk_module
from kvferry.kv_offload.disk import DiskStore
from tests.support.small_disk import fill_disk, mount_small_disk

BLOCK_BYTES = 1 << 16
MIB = 1 << 20


@pytest.fixture
def small_disk():
    with mount_small_disk(8) as directory:
        yield directory


async def open_disk(directory, host):
    disk = DiskStore(directory / "kv", 50 * MIB, host)
    await disk.resize_pool()
    return disk


async def write_blocks(disk, host, values):
    for value in values:
        host[0] = value
        assert (await disk.write([bytes([value])], [0], [value])).succeeded


def make_host_tier():
    return torch.zeros(2, BLOCK_BYTES, dtype=torch.uint8)


async def test_disk_tier_keeps_a_reserve_evicts_lru_blocks_for_other_data_and_grows_again(small_disk):
    disk = await open_disk(small_disk, host := make_host_tier())
    await write_blocks(disk, host, range(1, 200))
    assert 3.9 * MIB < shutil.disk_usage(small_disk).free < 4.2 * MIB

    (small_disk / "redis").mkdir()
    (durable_path := small_disk / "redis/data").write_bytes(bytes(MIB))
    await disk.resize_pool()
    assert shutil.disk_usage(small_disk).free >= 5 * MIB  # Includes the space to rewrite the stored data.
    kept_values = sorted(key[0] for key in disk.pool.get_cached_hashes())  # noqa: SIM118
    assert len(kept_values) > 25 and kept_values == list(range(kept_values[0], 200))
    for value in kept_values:
        transfer, _ = await disk.read([bytes([value])], [1])
        assert transfer.succeeded and (host[1] == value).all()

    filler_path = fill_disk(small_disk)
    await disk.resize_pool()
    assert disk.pool.num_total_blocks == 0 and (small_disk / "kv/v1-1/blocks").stat().st_blocks == 0
    filler_path.unlink()
    durable_path.unlink()
    await disk.resize_pool()
    await write_blocks(disk, host, range(1, 100))
    assert disk.pool.num_evictable_blocks > 60


async def test_disk_tier_opens_on_a_full_disk(small_disk):
    filler_path = fill_disk(small_disk)
    disk = await open_disk(small_disk, host := make_host_tier())
    assert disk.pool.num_total_blocks == 0
    filler_path.unlink()
    await disk.resize_pool()
    await write_blocks(disk, host, [1])


async def test_disk_tier_evicts_all_blocks_without_hole_punching(small_disk, monkeypatch):
    def refuse_hole(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(disk_module, "punch_hole", refuse_hole)
    disk = await open_disk(small_disk, host := make_host_tier())
    await write_blocks(disk, host, range(1, 100))
    (small_disk / "other").write_bytes(bytes(MIB))
    await disk.resize_pool()
    assert not disk.pool.get_cached_hashes() and shutil.disk_usage(small_disk).free > 6 * MIB
    await disk.resize_pool()
    await write_blocks(disk, host, [1])
