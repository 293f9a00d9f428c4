"""The registry of LoRA adapters. Workers have no registry: each request carries its adapter's path."""

import asyncio
import re
import secrets
import shutil
import tempfile
import time
from array import array
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Self

from kvferry.core.config import ClusterInfo
from kvferry.core.errors import RequestError, StartupError
from kvferry.core.lora import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    LoraAdapterError,
    LoraAdapterFiles,
    LoraRequest,
)
from kvferry.core.messages import SamplingParams
from kvferry.core.pooling import PoolingParams
from kvferry.gateway.config import GatewayConfig
from kvferry.gateway.storage.adapter_table import AdapterEntry, AdapterTable
from kvferry.router.router import Router

MAX_ADAPTERS = 1024
_NAME_PATTERN = re.compile(r"\w[\w.:/@+-]{0,199}", re.ASCII)
_DELETE_DELAY_S = 600.0  # Queued or migrated requests may still need an unloaded adapter's copy.


class LoraRegistry:
    """Serves adapters inside `async with`, if `lora_dir` or `lora_modules` is set."""

    def __init__(self, config: GatewayConfig, info: ClusterInfo, router: Router) -> None:
        self._config = config
        self._router = router
        self._is_enabled = bool(config.lora_dir or config.lora_modules)
        self._table = AdapterTable(info.run_id, info.redis_url if self._is_enabled else None)
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        if not self._is_enabled:
            return self
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._table.close)
            shared_directory = self._config.metrics_dir or stack.enter_context(tempfile.TemporaryDirectory())
            self._copies_directory = Path(shared_directory, "adapters")
            self._copies_directory.mkdir(exist_ok=True)
            if (
                not await self._table.refresh()
            ):  # The table exists if this gateway restarted or is not the first.
                await self._load_configured()
            stack.callback(asyncio.create_task(self._table.run_sync_loop()).cancel)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def find_adapter(self, name: str) -> AdapterEntry | None:
        return await self._table.get(name) if _NAME_PATTERN.fullmatch(name) else None

    async def list_adapters(self) -> dict[str, AdapterEntry]:
        return await self._table.get_all()

    async def load_adapter(self, name: str, path: str, *, replace: bool) -> AdapterEntry:
        if not self._config.lora_dir:
            message = "This server loads no adapters while it runs. Start it with --lora-dir DIRECTORY."
            raise RequestError(message, code="lora_disabled")
        self._check_name(name)
        loaded = await self.list_adapters()
        message = f"The adapter `{name}` is already loaded. Unload it first, or set `load_inplace`."
        exists_error = RequestError(message, code="adapter_exists", param="lora_name")
        if name in loaded and not replace:
            raise exists_error
        if name not in loaded and len(loaded) >= MAX_ADAPTERS:
            raise RequestError(f"At most {MAX_ADAPTERS} adapters may be loaded.", code="too_many")
        entry = await self._validate_adapter(
            await asyncio.to_thread(_resolve_within_root, Path(self._config.lora_dir), path)
        )
        try:
            if not await self._table.add(name, entry, replace=replace):
                raise exists_error
        except RequestError:
            self._schedule_deletion(entry.adapter)
            raise
        if name in loaded:
            self._schedule_deletion(loaded[name].adapter)
        return entry

    async def unload_adapter(self, name: str) -> None:
        if (entry := await self.find_adapter(name)) is None:
            message = f"No adapter `{name[:200]}` is loaded."
            raise RequestError(message, status=404, code="model_not_found", param="lora_name")
        await self._table.remove(name)
        self._schedule_deletion(entry.adapter)

    async def _load_configured(self) -> None:
        for name, path in self._config.lora_modules:
            try:
                self._check_name(name)
                self._table.entries[name] = await self._validate_adapter(Path(path))
            except RequestError as error:
                raise StartupError(f"--lora-modules {name}: {error}") from None
        await self._table.synchronize()

    def _check_name(self, name: str) -> None:
        if not _NAME_PATTERN.fullmatch(name):
            message = (
                "An adapter's name is up to 200 letters, digits or _, with any of .:/@+- after the first."
            )
            raise RequestError(message, param="lora_name")
        if name == self._config.model_name:
            raise RequestError(f"`{name}` is the name of the base model.", param="lora_name")

    async def _validate_adapter(self, directory: Path) -> AdapterEntry:
        """Run one token through the adapter on a worker, since only workers know the model's layers."""
        adapter = await asyncio.to_thread(self._copy_adapter, directory)
        params = SamplingParams(max_tokens=1, adapter=adapter, readout=PoolingParams(pooling="lasttoken"))
        try:
            stream = self._router.submit(
                f"adapter-{secrets.token_hex(16)}", array("i", [0]), params, salt=b""
            )
            with closing(stream):
                if error := (await anext(stream)).error:
                    raise LoraAdapterError(error)
        except BaseException:
            shutil.rmtree(adapter.directories[0], ignore_errors=True)
            raise
        return AdapterEntry(adapter, int(time.time()))

    def _copy_adapter(self, directory: Path) -> LoraRequest:
        """Make a private copy for the workers on this node, so that a trainer may overwrite `directory`."""
        files = LoraAdapterFiles.from_directory(directory)
        files.parse_config()
        copy = Path(tempfile.mkdtemp(dir=self._copies_directory))
        try:
            (copy / ADAPTER_CONFIG_FILE).write_bytes(files.config)
            (copy / ADAPTER_WEIGHTS_FILE).write_bytes(files.weights)
        except OSError as error:
            shutil.rmtree(copy, ignore_errors=True)
            message = f"Cannot keep a copy of the adapter in the temporary directory: {error.strerror}."
            raise RequestError(message, status=503, code="unavailable") from None
        return LoraRequest(files.compute_digest(), (str(copy), str(directory)))

    def _schedule_deletion(self, adapter: LoraRequest) -> None:
        copy = self._copies_directory / Path(adapter.directories[0]).name
        asyncio.get_running_loop().call_later(_DELETE_DELAY_S, shutil.rmtree, copy, True)


def _resolve_within_root(root: Path, path: str) -> Path:
    """Resolve `path` under `root`. Reject it if it or its files escape `root` by symlinks or `..`."""
    try:
        root = root.resolve()
        directory = (root / path).resolve()
        if all(
            (directory / name).resolve().is_relative_to(root)
            for name in (".", ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE)
        ):
            return directory
    except (OSError, ValueError, RuntimeError):  # A NUL byte or a symlink loop.
        pass
    raise LoraAdapterError(
        "`lora_path` must be a directory inside --lora-dir, as must the targets of its symlinks."
    )
