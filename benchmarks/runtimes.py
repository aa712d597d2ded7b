"""llama.cpp and OpenVINO as contenders of `benchmarks.models`. Each quantizes with its own tools."""

import ctypes
import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


class LlamaCpp:
    def __init__(self, kind: str, model: str, folder: Path) -> None:
        import llama_cpp

        self.api = api = llama_cpp
        self._quiet = api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self._quiet, None)
        api.llama_backend_init()
        if (
            b"AVX2 = 1" not in api.llama_print_system_info()
            and b"NEON = 1" not in api.llama_print_system_info()
        ):
            raise RuntimeError("this llama.cpp has no vector code; build it with CMAKE_ARGS=-DGGML_NATIVE=ON")
        source, file = (folder / f"{Path(model).name}-{suffix}.gguf" for suffix in ("F16", kind))
        if not source.exists():
            _write_gguf(model, source)
        if not file.exists():
            settings = api.llama_model_quantize_default_params()
            settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
            _check(api.llama_model_quantize(bytes(source), bytes(file), ctypes.byref(settings)))
        self.model = api.llama_model_load_from_file(bytes(file), api.llama_model_default_params())
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))
        self.context = None

    def prefill(self, prompt: Tensor) -> Callable[[], Tensor]:
        self._open(1, len(prompt))

        def run() -> Tensor:
            self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)
            return self._decode(prompt.tolist(), range(len(prompt)), [0] * len(prompt))

        return run

    def decoder(self, prompt: Tensor, batch: int, room: int, _: object) -> Callable[[Tensor], Tensor]:
        self._open(batch, room)
        for start, part in zip(range(0, len(prompt), 512), prompt.split(512), strict=True):
            self._decode(part.tolist(), range(start, start + len(part)), [0] * len(part))
        for sequence in range(1, batch):
            self.api.llama_memory_seq_cp(self.api.llama_get_memory(self.context), 0, sequence, -1, -1)
        places = iter(range(len(prompt), room))
        return lambda tokens: self._decode(tokens.flatten().tolist(), [next(places)] * batch, range(batch))

    def _open(self, batch: int, room: int) -> None:
        api, settings = self.api, self.api.llama_context_default_params()
        if self.context:
            api.llama_free(self.context)
        settings.n_ctx, settings.n_seq_max = batch * (room + 256), batch
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self.context, self.batch = (
            api.llama_init_from_model(self.model, settings),
            api.llama_batch_init(512, 0, 1),
        )

    def _decode(self, tokens: list[int], places: object, sequences: object) -> Tensor:
        """The logits after the last token of the last sequence. Those of every sequence are computed."""
        batch, sequences = self.batch, list(sequences)
        batch.n_tokens = len(tokens)
        for index, (token, place, sequence) in enumerate(zip(tokens, places, sequences, strict=True)):
            batch.token[index], batch.pos[index], batch.n_seq_id[index] = token, place, 1
            batch.seq_id[index][0] = sequence
            batch.logits[index] = sequences[index + 1 : index + 2] != [sequence]
        _check(self.api.llama_decode(self.context, batch))
        logits = self.api.llama_get_logits_ith(self.context, -1)
        return torch.from_numpy(np.ctypeslib.as_array(logits, (self.vocabulary,)))


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"llama.cpp failed with status {status}")


def _write_gguf(name: str, file: Path) -> None:
    """A Llama with no tokenizer, as tokens are given by number."""
    import gguf

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for path, weight in model.named_parameters():
        weight = weight.detach()
        if path.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbours within a head, and transformers its two halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(
            names.get_name(path, [".weight"]), (weight.half() if weight.dim() == 2 else weight).numpy()
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class OpenVino:
    """A stateful model from `optimum-cli`, with the runtime's defaults: int8 inputs and an 8-bit cache."""

    def __init__(self, kind: str, model: str, folder: Path) -> None:
        import openvino
        from openvino import opset13 as ops

        exported = folder / f"{Path(model).name}-openvino-{kind}"
        if not exported.exists():
            # Groups of 128 do not divide SmolLM2's width, and would leave most of it in float.
            format = ["--weight-format", kind, *["--group-size", "64"] * (kind == "int4")]
            subprocess.run(["optimum-cli", "export", "openvino", "-m", model, *format, exported], check=True)
        core = openvino.Core()
        graph = core.read_model(exported / "openvino_model.xml")
        # Only the last token's logits, as OpenVINO GenAI arranges too.
        head = graph.get_results()[0]
        while head.get_type_name() != "MatMul":
            head = head.input_value(0).get_node()
        head.input(0).replace_source_output(ops.slice(head.input_value(0), [-1], [2**31], [1], [1]).output(0))
        graph.validate_nodes_and_infer_types()
        settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
        self.request = core.compile_model(graph, "CPU", settings).create_infer_request()
        self.length = 0

    def prefill(self, prompt: Tensor) -> Callable[[], Tensor]:
        def run() -> Tensor:
            self.request.reset_state()
            self.length = 0
            return self._infer(prompt[None], np.zeros(1, np.int32))

        return run

    def decoder(self, prompt: Tensor, batch: int, room: int, _: object) -> Callable[[Tensor], Tensor]:
        self.request.reset_state()
        self.length = 0
        self._infer(prompt.expand(batch, -1).contiguous(), np.zeros(batch, np.int32))
        return lambda tokens: self._infer(tokens, np.arange(batch, dtype=np.int32))

    def _infer(self, tokens: Tensor, beams: np.ndarray) -> Tensor:
        batch, count = tokens.shape
        places = np.tile(np.arange(self.length, self.length + count), (batch, 1))
        self.length += count
        inputs = {"input_ids": tokens.numpy(), "position_ids": places, "beam_idx": beams}
        inputs["attention_mask"] = np.ones((batch, self.length), np.int64)
        return torch.from_numpy(self.request.infer(inputs, share_outputs=True)[0][-1, -1])
