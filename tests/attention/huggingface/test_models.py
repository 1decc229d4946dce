"""Training and generation with attn_implementation="fa_kernels", against eager attention."""

import os

import pytest
import torch

import fa_kernels as fa
from fa_kernels.attention import dispatch

pytestmark = pytest.mark.full  # transformers is an extra, installed by make test-full

LENGTHS = (3, 7, 2)  # Of the documents in a packed row.


@pytest.fixture(scope="module")
def families():
    from tests.attention.huggingface import families

    fa.register_transformers()
    return families


def language_models(families, name, device):
    from transformers import AutoModelForCausalLM

    return families.twins(name, device, AutoModelForCausalLM, eos_token_id=None)


def gradients(model, states):
    model.zero_grad()
    states.sin().sum().backward()
    return states, {key: p.grad for key, p in model.named_parameters() if p.grad is not None}


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "name", ["llama", "mistral", "gemma2", "gpt_oss", "llama4_text", "bert", "modernbert", "t5"]
)
def test_gradients_match_eager(families, device, name):
    eager, ours = families.twins(name, device)
    for _, inputs, compared in families.batches(eager, device):
        expected = gradients(eager, eager(**inputs)[0][compared])
        with families.calls() as masks:
            assert_same(gradients(ours, ours(**inputs)[0][compared]), expected)
        assert masks
        if name != "t5":  # Its position bias is a dense mask.
            assert all(mask is None or mask.built is None for mask in masks)
    if name == "gpt_oss":
        assert expected[1]["layers.0.self_attn.sinks"].abs().min() > 0


def packed(families, device):
    tokens = torch.randint(3, families.VOCABULARY, (1, sum(LENGTHS)), device=device)
    positions = torch.cat([torch.arange(n, device=device) for n in LENGTHS])[None]
    offsets = torch.tensor([0, *LENGTHS], device=device).cumsum(0).int()
    return tokens, positions, {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("told", ["positions", "offsets", "offsets and a mask", "checkpointing"])
def test_packed_documents_do_not_see_each_other(families, device, name, told):
    eager, ours = families.twins(name, device)
    tokens, positions, offsets = packed(families, device)
    alone = torch.cat([eager(part)[0] for part in tokens.split(LENGTHS, 1)], 1)
    options = offsets if "offsets" in told else {"use_cache": False}
    if "mask" in told:
        options["attention_mask"] = torch.ones_like(tokens)
    if told == "checkpointing":
        ours.train().gradient_checkpointing_enable({"use_reentrant": True})
    with families.calls() as masks:
        results = gradients(ours, ours(tokens, position_ids=positions, **options)[0])
    assert_same(results, gradients(eager, alone))
    assert all(mask.built is None for mask in masks)


@pytest.mark.parametrize("part", ["model", "model as one graph", "layers"])
def test_compiled_training_matches_eager(families, device, monkeypatch, part):
    eager, ours = families.twins("llama", device, num_hidden_layers=1)
    tokens, positions, offsets = packed(families, device)
    torch.compiler.reset()
    for module in ours.layers if part == "layers" else [ours]:
        module.compile(backend="aot_eager", fullgraph=part != "model")
    masks, forward = [], dispatch.forward
    monkeypatch.setattr(dispatch, "forward", lambda *x: masks.append(x[3].mask) or forward(*x))
    padding = (torch.arange(sum(LENGTHS), device=device) < 9)[None].long()
    for options in ({}, {"attention_mask": padding}, {"position_ids": positions} | offsets):
        expected, results = (
            gradients(m, m(tokens, use_cache=False, **options)[0]) for m in (eager, ours)
        )
        assert_same(results, expected)
    assert part == "model as one graph" or masks == [None] * 3


def test_a_compiled_model_that_reads_our_mask(families, device):
    eager, ours = families.twins("t5", device, num_layers=1, num_decoder_layers=1)
    _, (_, inputs, _), _ = families.batches(eager, device)
    torch.compiler.reset()
    ours.compile(backend="aot_eager")
    assert_same(families.states(ours, inputs), families.states(eager, inputs))


def generated(model, tokens, mask, **options):
    result = model.generate(
        tokens,
        attention_mask=mask,
        max_new_tokens=6,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return result.sequences, result.logits


def prompts(families, device):
    tokens = torch.randint(3, families.VOCABULARY, (2, 7), device=device)
    return tokens, (
        torch.arange(7, device=device) >= torch.tensor([[0], [4]], device=device)
    ).long()


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_past_a_window_matches_eager(families, device, name, cache):
    given, options = prompts(families, device), {"cache_implementation": cache}
    eager, ours = language_models(families, name, device)
    try:
        expected = generated(eager, *given, disable_compile=True, **options)
    except TypeError as error:  # transformers 5.17, with chunks and a static cache.
        pytest.skip(f"this version of transformers fails with eager attention: {error}")
    assert_same(generated(ours, *given, disable_compile=True, **options), expected)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 3}],
    ids=["greedy", "beams", "guessed tokens", "prefill in chunks"],
)
def test_generation_from_one_unpadded_prompt_matches_eager(families, device, name, options):
    eager, ours = language_models(families, name, device)
    tokens = torch.randint(3, families.VOCABULARY, (1, 4), device=device).repeat(1, 2)
    given, options = (tokens, torch.ones_like(tokens)), {"disable_compile": True, **options}
    assert_same(generated(ours, *given, **options), generated(eager, *given, **options))


def test_compiled_generation_matches_eager(families, device):
    from transformers import CompileConfig

    eager, ours = language_models(families, "gemma2", device)
    batches = [prompts(families, device) for _ in range(2)]

    def compiled(model, **backend):
        config = CompileConfig(fullgraph=True, **backend)
        config._compile_all_devices = True
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        options = {"cache_implementation": "static", "compile_config": config}
        results = [generated(model, *given, **options) for given in batches]
        return results, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    # On a GPU we take transformers' default: Inductor with CUDA graphs.
    backend = {"backend": "aot_eager", "mode": None} if device.type == "cpu" else {}
    results, graphs = compiled(ours, **backend)
    for result, given in zip(results, batches, strict=True):
        assert_same(result, generated(eager, *given))
    # How often the cache itself causes a new graph depends on torch's version.
    _, eager_graphs = compiled(eager, backend="eager", mode=None)
    assert 1 <= graphs <= eager_graphs


@pytest.mark.parametrize("name", ["llama", "mistral", "phimoe", "gemma2", "gpt_oss"])
def test_continuous_batching_matches_eager(families, device, name):
    import transformers

    eager, ours = language_models(families, name, device)
    requests = [torch.randint(3, families.VOCABULARY, (n,)).tolist() for n in (3, 11, 6)]
    config = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    # Few tokens to a batch, so that a prompt is cut in two, and prompts mix with decoding.
    sizes, options = {"num_blocks": 16, "max_batch_tokens": 8}, {}
    if hasattr(transformers, "ContinuousBatchingConfig"):
        options["continuous_batching_config"] = transformers.ContinuousBatchingConfig(**sizes)
    else:
        vars(config).update(sizes)
    results = ours.generate_batch(requests, generation_config=config, progress_bar=False, **options)
    assert ours.config._attn_implementation.endswith("fa_kernels")
    assert len(results) == len(requests)
    for result in results.values():
        prompt = torch.tensor([result.prompt_ids], device=device)
        expected = eager.generate(prompt, max_new_tokens=5, do_sample=False)
        assert result.generated_tokens == expected[0, prompt.shape[1] :].tolist()


@pytest.fixture(scope="module")
def pretrained(families, device):
    import transformers

    if os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("needs a model download, and HF_HUB_OFFLINE is set")
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["The capital of France is a city called", "One, two,"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
    assert not batch.attention_mask.all()
    load = transformers.AutoModelForCausalLM.from_pretrained
    return batch, [load(name, attn_implementation=a).to(device) for a in ("eager", "fa_kernels")]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("rows", [1, 2], ids=["unpadded", "left-padded"])
def test_a_pretrained_model_generates_the_same_text(pretrained, cache, rows):
    batch, models = pretrained
    expected, ours = (
        model.generate(
            **{key: x[:rows] for key, x in batch.items()},
            max_new_tokens=5,
            do_sample=False,
            cache_implementation=cache,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
            pad_token_id=model.config.eos_token_id,
        )
        for model in models
    )
    assert torch.equal(ours.sequences, expected.sequences)
    torch.testing.assert_close(ours.logits, expected.logits, atol=1e-3, rtol=1e-4)


def test_gemma4_trains_and_generates_with_heads_of_512(families, device, monkeypatch):
    from transformers import AutoModelForCausalLM

    named = {"eos_token_id": None, "head_dim": 64, "initializer_range": 0.05}
    eager, ours = families.twins("gemma4_text", device, AutoModelForCausalLM, **named)
    ours.half()  # test_families.py has it in fp32.
    widths, forward = set(), dispatch.forward
    monkeypatch.setattr(dispatch, "forward", lambda *x: widths.add(x[0].shape[-1]) or forward(*x))
    tokens, mask = prompts(families, device)

    def run(model):
        steps = generated(model, tokens, mask)
        loss = model(tokens, labels=tokens).loss
        weights = [layer.self_attn.k_proj.weight for layer in model.model.layers]
        return steps[0], [torch.stack(steps[1]), *torch.autograd.grad(loss, weights)]

    (expected_tokens, expected), (our_tokens, results) = run(eager), run(ours)
    assert widths == {64, 512} and torch.equal(our_tokens, expected_tokens)
    for result, exact in zip(results, expected, strict=True):
        assert torch.dist(result.float(), exact) < 0.03 * exact.norm()
