# %% [markdown]
r"""
# Lab 11 · Data and evaluation

**What exactly does a row teach the model? And how do you know that it worked?**

So far the tokens have simply been there, and a run has counted as right if it matched one process. Neither is enough at work. Between your file and the loss stand a template, a mask, a length limit and some padding, and
each can go wrong without an error. In this lab you build them, break them on a real model, and then learn to judge a run by rows that it has never seen.

*You need:* labs 02, 05 and 06. *It takes:* 4 hours, 3 minutes of them computing.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import json
import math
import os
import random
import uuid

import pandas as pd
import torch
import torch.distributed as dist
import torch.nn.functional as F

import labkit
from labkit import plots

lab = labkit.start(TIER)
IGNORED = -100  # the label that cross-entropy skips

# %% [markdown]
r"""
## 1. A conversation becomes one text

A data file holds conversations: lists of messages, each with a role. A language model knows nothing of roles. It reads one sequence of tokens, and predicts the next. So something must write the roles *into* the text.

![Three messages go through a chat template and become one text with markers between the turns. The tokenizer turns that into token ids, and a mask says which of them carry loss.](figures/pipeline.png)

That is the job of the **chat template**, a small program in the Jinja language that comes with the tokenizer. Here is SmolLM2's, and what it makes of a row of lab 00's task, in which a customer's request becomes an order slip.
"""

# %%
from transformers import AutoModelForCausalLM, AutoTokenizer

labkit.save_tiny_task("task")
MODEL = labkit.pretrained_or_tiny()
MODEL = "task/model" if MODEL == "tiny" else MODEL
tokenizer = AutoTokenizer.from_pretrained(MODEL)

slip = labkit.training_examples(1)[0]
print(tokenizer.chat_template, end="\n\n----------\n")
print(tokenizer.apply_chat_template(slip, tokenize=False))

# %% [markdown]
r"""
`<|im_start|>` and `<|im_end|>` are **special tokens**: each is one token, added to the vocabulary for this job. This layout is called ChatML. Llama, Gemma and Mistral each have another, and a model works well only under the one that it was trained with.

When you *use* the model, the template gets the conversation so far and `add_generation_prompt=True`. It then ends with the **generation prompt**, the opening of an assistant's turn. The model writes on from
there, until it writes its **stop token**, `<|im_end|>`.
"""

# %%
print(repr(tokenizer.apply_chat_template(slip[:-1], tokenize=False, add_generation_prompt=True)))

# %% [markdown]
r"""
Real conversations hold more than text. In this one the assistant makes a **tool call**: it asks the program around it to run a function. The result comes back as a message with the role `tool`.

> **Predict.** We hand it to the same template. Will that raise an error? If not, what will the model learn to write after the user's question?
"""

# %% tags=["setup"]
call = {"type": "function", "function": {"name": "stock", "arguments": {"goods": "lamps"}}}
with_tool = [
    {"role": "system", "content": "You run the shop."},
    {"role": "user", "content": "Are there lamps left?"},
    {"role": "assistant", "content": "", "tool_calls": [call]},
    {"role": "tool", "content": "4"},
    {"role": "assistant", "content": "Yes, four."},
    {"role": "user", "content": "Send two to Oslo."},
    {"role": "assistant", "content": "Oslo | lamps | 2"},
]

# %%
print(tokenizer.apply_chat_template(with_tool, tokenize=False))

# %% [markdown]
r"""
The call is gone, and the model would learn to answer with nothing. A template prints the fields that its author thought of, and drops the rest in silence. Others drop the system message, or the reasoning of a model that thinks
before it answers. **Always read a few rendered rows before you train.**
"""

# %% [markdown]
r"""
### Exercise: render a conversation

Write a template that keeps the calls, in plain Python. Return the text of `messages` in ChatML, as above, with a line break after each `<|im_end|>`. Add no message of your own.

An assistant's message may have `tool_calls`, and its `content` may then be empty or `None`. Each call follows the content directly, as the JSON of its `function`, with `json.dumps`'s usual spacing:

```
<|im_start|>assistant
One moment.<tool_call>{"name": "stock", "arguments": {"goods": "lamps"}}</tool_call><|im_end|>
```

The model should write `Malmö` and not `Malm\u00f6`, so keep such letters as they are. With `add_generation_prompt`, end with the generation prompt.
"""


# %% nbgrader={"solution": true, "grade_id": "render_chat"}
def render_chat(messages, add_generation_prompt=False):
    ### BEGIN SOLUTION
    text = ""
    for message in messages:
        text += f"<|im_start|>{message['role']}\n{message['content'] or ''}"
        for call in message.get("tool_calls", []):
            text += f"<tool_call>{json.dumps(call['function'], ensure_ascii=False)}</tool_call>"
        text += "<|im_end|>\n"
    if add_generation_prompt:
        text += "<|im_start|>assistant\n"
    return text
    ### END SOLUTION


# %%
labkit.check("render_chat", render_chat)

# %% [markdown]
r"""
A template is stored as Jinja and not as Python so that it can travel with the model, to any server in any language. Here is the same one, and from now on our tokenizer uses it. The two `generation` tags print nothing: we come to them next.
"""

# %%
tokenizer.chat_template = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content or '' }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
print(tokenizer.apply_chat_template(with_tool[1:4], tokenize=False))

# %% [markdown]
r"""
(A real template for tools also prints each function's **schema**, its name and arguments, into the system message. That is how a model can call a function that it has never seen. A data file keeps those in a column named `tools`.)
"""

# %% [markdown]
r"""
## 2. Which tokens carry loss

Training makes the model better at writing whichever tokens carry loss. So there is one rule: **a token carries loss if the model will have to write it.** Everything else it only has to read. The choice is the **loss mask**, and it is
stored in `labels`: a copy of `input_ids`, with -100 wherever there is no loss.

![A row of tokens above a row of labels. The labels of the prompt are minus 100, and those of the answer and its stop token equal the tokens. Arrows show that each position predicts the label one place to its right.](figures/labels.png)

$$\text{loss} = -\frac{1}{|M|} \sum_{t \in M} \log p(x_t \mid x_1 \ldots x_{t-1}) \qquad M: \text{the tokens that carry loss}$$

A label stands *under its own token*. If you pass `labels=` to the model, it moves them one place by itself, so you must not. If you take the loss from the logits, as in lab 02, the shift is yours to make. And a masked token is still read: the answer attends to it, and gradients flow back through it.

> **Predict.** Go through `with_tool`. Does the tool call carry loss? The tool's reply? `<|im_start|>assistant`? Which of the seven `<|im_end|>` do?
"""


# %%
def encode(chat):
    """transformers' way. It needs a template with `generation` tags around what the assistant writes."""
    found = tokenizer.apply_chat_template(chat, return_assistant_tokens_mask=True)
    ids = found["input_ids"]
    return {"input_ids": ids, "labels": [token if has_loss else IGNORED for token, has_loss in zip(ids, found["assistant_masks"], strict=True)]}


def show(row, title):
    return plots.tokens([tokenizer.decode(token) for token in row["input_ids"]], [label != IGNORED for label in row["labels"]], title=title)


show(encode(with_tool), "The coloured tokens carry loss")

# %% [markdown]
r"""
The model writes the call, so the call carries loss. The *program* writes the reply. With loss on it, the model would learn to make up the stock instead of looking it up. The generation prompt is written for the model, and the stop token by it.

All three answers are learned from one forward pass, because attention is causal: each sees exactly the turns before it, as it will in use.
"""

# %% [markdown]
r"""
### Exercise: the loss mask

Most templates have no `generation` tags, so do without them. Return `{"input_ids": ..., "labels": ...}`, two lists of equal length, for the whole conversation under *this* tokenizer's template.

- In each assistant's turn, loss starts where the generation prompt ends. It runs up to and including the stop token, `tokenizer.eos_token_id`. Whatever the template prints after that has none.
- An assistant's message with `"weight": 0` carries no loss. That is how you keep a wrong answer in the conversation, to teach the correction that follows it.
- The template need not be ChatML, and the user may say the very words that the assistant says. You can rely on this: the tokens of the first few messages, with or without a generation prompt before an assistant's turn, are the start of the tokens of all.

`tokenizer.apply_chat_template(messages, add_generation_prompt=...)["input_ids"]` renders and tokenizes in one call. If you do it in two, pass `add_special_tokens=False` to the second: many tokenizers
put a begin-of-text token in front, and their templates have printed one already.

<details><summary>Hint</summary>

How many tokens stand before the answer in message `i`? Ask the template for the prompt that you would give the model at that point.

</details>
"""


# %% nbgrader={"solution": true, "grade_id": "loss_mask"}
def loss_mask(tokenizer, messages):
    ### BEGIN SOLUTION
    input_ids = tokenizer.apply_chat_template(messages)["input_ids"]
    labels = [IGNORED] * len(input_ids)
    for turn, message in enumerate(messages):
        if message["role"] == "assistant" and message.get("weight", 1) != 0:
            start = len(tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"])
            end = input_ids.index(tokenizer.eos_token_id, start) + 1
            labels[start:end] = input_ids[start:end]
    return {"input_ids": input_ids, "labels": labels}
    ### END SOLUTION


# %%
labkit.check("loss_mask", loss_mask)

# %% [markdown]
r"""
What you relied on is called being **prefix-preserving**, and not every template is. Qwen3's deletes the reasoning of earlier turns once a new question arrives, so a turn's text depends on what follows it. For such models TRL
ships *training templates*, which have the tags and keep the reasoning.
"""

# %% [markdown]
r"""
## 3. What a wrong mask teaches

Here are three mistakes that are each one line long, and each common.

| mistake | how it comes about |
| --- | --- |
| no loss on the stop token | many tokenizers pad with their stop token, SmolLM2's too, and the code that pads masks every token that equals the padding |
| cut short | the row is longer than `max_length`, and **truncation** keeps its start. The answer is at its end |
| labels shifted twice | you moved the labels one place, as the formula suggests, and so did the model |

We fine-tune the real model on the order slips four times: once rightly, and once with each mistake. To keep the runs short, only the upper half of the layers gets LoRA adapters. The backward pass can then stop halfway.

> **Predict.** For each mistake, write down what the model will answer where `Tokyo | bowls | 4` is right. Will the training loss show you which runs are wrong?
"""

# %%
import peft


def no_stop(row):
    return row | {"labels": [IGNORED if label == tokenizer.eos_token_id else label for label in row["labels"]]}


def cut_short(row):
    answer_starts = next(place for place, label in enumerate(row["labels"]) if label != IGNORED)
    return {name: values[: answer_starts + 3] for name, values in row.items()}


def shifted_twice(row):
    return row | {"labels": [*row["labels"][1:], IGNORED]}


def fine_tune(rows):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(lab.device)
    layers = model.config.num_hidden_layers
    lora = peft.LoraConfig(
        r=16,
        lora_alpha=32,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        layers_to_transform=list(range(layers // 2, layers)),
    )
    model = peft.get_peft_model(model, lora)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, total_iters=len(rows))
    losses = []
    for row in rows:
        loss = model(**{name: torch.tensor([values], device=lab.device) for name, values in row.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return model, losses


def answer_all(model, chats):
    """Let the model write the last message of each chat, all in one batch."""
    # The model writes on from the right end of each prompt, so the padding must go on the left.
    prompts = tokenizer.apply_chat_template(
        [chat[:-1] for chat in chats], add_generation_prompt=True, padding=True, tokenizer_kwargs={"padding_side": "left"}, return_tensors="pt"
    ).to(lab.device)
    written = model.generate(**prompts, max_new_tokens=14, do_sample=False, pad_token_id=tokenizer.pad_token_id)
    texts = tokenizer.batch_decode(written[:, prompts["input_ids"].shape[1] :])
    # An answer that ends early is padded too. Keep it up to its first stop token.
    return ["".join(text.partition(tokenizer.eos_token)[:2]) for text in texts]


mistakes = {"right": dict, "no loss on the stop token": no_stop, "cut short": cut_short, "labels shifted twice": shifted_twice}
unseen = labkit.held_out_examples(3)[1:]
curves, answers = {}, {"wanted": [chat[-1]["content"] for chat in unseen]}
for name, spoil in mistakes.items():
    model, curves[name] = fine_tune([spoil(encode(chat)) for chat in labkit.training_examples(12)])
    answers[name] = answer_all(model, unseen)
display(plots.lines(curves, title="Four runs that all look as if they learn", ylabel="training loss"))
pd.DataFrame(answers, index=["one order", "another"]).T

# %% [markdown]
r"""
The loss falls steeply in every run, because every model learns just what it was taught. Two of the three mistakes end as close to 0 as the right run. With one row in a step, a single hard row shows as a spike. (Offline, the tiny model starts from random weights, and 12 steps teach it nothing. Read the results in the course's executed notebook.)

- **No loss on the stop token.** The slip is right, and then it goes on. This model *knew* how to stop before we began. We made other tokens likelier, and nothing kept that one up.
- **Cut short.** It starts well, and has never seen how a slip ends. When only the longest rows of a data set are cut, the model never sees a long answer end, and may not stop after one.
- **Labels shifted twice.** It was taught to predict the token after the next, so it skips tokens, and can loop by hopping from one bar to the next. Here the curve does give a clue: a pretrained model should not *start* at a loss as high as that of guessing, $\ln 49{,}152 = 10.8$.

The training loss cannot tell you whether the labels are right, because it is measured against them. Only looking at the labels can, or letting the model write.
"""

# %% [markdown]
r"""
### Exercise: a collator

Rows differ in length, and a batch is a rectangle. A **collator** pads them to the longest. Return a dict of three `torch.long` tensors, each `[rows, longest]`: `input_ids`, padded on the right with `pad_id`; `attention_mask`, which is 1 for real tokens
and 0 for padding; and `labels`, with no loss on the padding. `pad_id` may be the stop token. Leave `rows` as they are.
"""


# %% nbgrader={"solution": true, "grade_id": "pad_rows"}
def pad_rows(rows, pad_id):  # each row: {"input_ids": [...], "labels": [...]}
    ### BEGIN SOLUTION
    longest = max(len(row["input_ids"]) for row in rows)

    def padded(lists, filler):
        return torch.tensor([values + [filler] * (longest - len(values)) for values in lists])

    input_ids = padded([row["input_ids"] for row in rows], pad_id)
    attention_mask = padded([[1] * len(row["input_ids"]) for row in rows], 0)
    labels = padded([row["labels"] for row in rows], IGNORED)
    return {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
    ### END SOLUTION


# %%
labkit.check("pad_rows", pad_rows)

# %% [markdown]
r"""
## 4. Padding, and packing

Padding carries no loss, but it goes through every layer like any other token. How much that wastes depends on the lengths, and real data has a long tail: many short chats, and a few long ones. Our customers now place one order or many.

> **Predict.** In shuffled batches of 8, what share of all the tokens that we compute is padding?
"""

# %%
rng = random.Random(0)
orders = labkit.training_examples()
chats = []
for _ in range(400):
    count = min(14, math.ceil(rng.expovariate(0.4)))
    chats.append(orders[0][:1] + [message for order in rng.sample(orders, count) for message in order[1:]])
rows = [encode(chat) for chat in chats]
lengths = [len(row["input_ids"]) for row in rows]


def computed(lengths, batch):
    batches = [lengths[start : start + batch] for start in range(0, len(lengths), batch)]
    return sum(max(some) * len(some) for some in batches)


print(f"from {min(lengths)} to {max(lengths)} tokens, mean {sum(lengths) / len(lengths):.0f}")
tokens = {f"batches of {batch}": computed(lengths, batch) for batch in [2, 8, 32]}
print(f"in batches of 8, {1 - sum(lengths) / tokens['batches of 8']:.0%} is padding")

# %% [markdown]
r"""
A batch is as long as its longest row, so the larger it is, the more it wastes. **Packing** puts several examples end to end in one row of a fixed length. So far a row has been one example, and `rows` in the code still are. A *packed row* holds several.

![Six examples of different lengths, each padded to the longest, fill six rows that are half empty. Packed, the same six fill three rows. In a packed row the positions start from zero again at each example.](figures/packing.png)

Finding the fewest rows is the bin-packing problem, which is hard, but a greedy rule comes very close. **Best fit decreasing** takes the longest example first, and puts each into the fullest row that still has room for it.
"""

# %% [markdown]
r"""
### Exercise: pack

Return a list of rows, each a list of indices into `lengths`. Every example is in exactly one row, whole, and no row holds more than `capacity` tokens. Use no more rows than best fit decreasing does. No example is longer than `capacity`.
"""


# %% nbgrader={"solution": true, "grade_id": "pack_examples"}
def pack_examples(lengths, capacity):
    ### BEGIN SOLUTION
    packs, room = [], []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        with_room = [row for row in range(len(packs)) if room[row] >= lengths[index]]
        if not with_room:
            packs.append([])
            room.append(capacity)
            with_room = [len(packs) - 1]
        row = min(with_room, key=lambda row: room[row])
        packs[row].append(index)
        room[row] -= lengths[index]
    return packs
    ### END SOLUTION


# %%
labkit.check("pack_examples", pack_examples)

# %% [markdown]
r"""
TRL's `pack_dataset` uses the same rule. Here is what it saves.
"""

# %%
import datasets
import trl

datasets.disable_progress_bars()
packed = trl.pack_dataset(datasets.Dataset.from_list(rows), seq_length=512, strategy="bfd")
tokens["packed into rows of 512"] = 512 * len(packed)
print(f"{len(rows)} examples fill {len(packed)} rows. Packing computes {tokens['batches of 8'] / (512 * len(packed)):.1f} times fewer tokens than batches of 8.")
plots.bars(
    {name: {"real": sum(lengths) / 1000, "padding": (total - sum(lengths)) / 1000} for name, total in tokens.items()},
    title="The tokens computed in one epoch", xlabel="thousands",
)

# %% [markdown]
r"""
Packing also gives every rank about the same number of tokens, so that none waits long at the all-reduce. But a step now holds several times as many examples, and an epoch has that many fewer steps: set the batch, and any schedule for the learning rate, with that in mind.

And examples that share a row must not see each other. transformers learns where each begins from `position_ids`, which start at 0 again, and then keeps attention within each one. That works only if you pass **no** `attention_mask`, and `use_cache=False`.
"""

# %% [markdown]
r"""
### Exercise: join a pack

Return one packed row, as a dict of three `torch.long` tensors, each `[1, tokens]`: `input_ids`, `position_ids` and `labels`. Nothing else goes in it. Keep the examples in order, and leave `rows` as they are. The model's summed loss on it must equal the sum of its losses on the examples one at a time.
In plain text every token has a label, the first one too.

<details><summary>Hint</summary>

Which position predicts the first token of the second example? Did anything predict that token when the example stood alone?

</details>
"""


# %% nbgrader={"solution": true, "grade_id": "join_pack"}
def join_pack(rows):
    ### BEGIN SOLUTION
    input_ids, position_ids, labels = [], [], []
    for row in rows:
        input_ids += row["input_ids"]
        position_ids += range(len(row["input_ids"]))
        labels += [IGNORED, *row["labels"][1:]]
    return {"input_ids": torch.tensor([input_ids]), "position_ids": torch.tensor([position_ids]), "labels": torch.tensor([labels])}
    ### END SOLUTION


# %%
labkit.check("join_pack", join_pack)

# %% [markdown]
r"""
## 5. A validation loss that is right

The training loss says how well the model does on rows that it is learning by heart. You care about the others. So keep some rows out of training, a **validation set**, and measure the same loss on those.

That sounds too simple to get wrong. Here is TRL's trainer, with its settings for the mask and the length. It evaluates the model before any training, on nine conversations.

> **Predict.** The model and the rows are the same each time. Does the validation loss depend on the batch size?
"""

# %%
import transformers

short = [index for index, length in enumerate(lengths) if length < 100][:9]  # chats of one to three orders
nine = datasets.Dataset.from_list([{"messages": chats[index]} for index in short])
config = trl.SFTConfig(
    output_dir="runs/lab11-evaluate",
    assistant_only_loss=True,  # without it, a `messages` row has loss on every token, the user's too
    max_length=512,  # these nine fit; longer rows would be cut short, with no warning
    bf16=False,
    use_cpu=True,  # nine rows need no GPU, and TRL refuses a single process that sees several
    pad_to_multiple_of=None,  # round lengths help only a GPU
    disable_tqdm=True,
)
trainer = trl.SFTTrainer(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config, train_dataset=nine, eval_dataset=nine, processing_class=tokenizer)
trainer.remove_callback(transformers.PrinterCallback)
reported = {}
for batch in [1, 9]:
    trainer.args.per_device_eval_batch_size = batch
    reported[f"batches of {batch}"] = trainer.evaluate()["eval_loss"]
del trainer
plots.bars(reported, title="One model, nine rows, two validation losses", xlabel="the trainer's eval_loss", digits=3)

# %% [markdown]
r"""
It takes each batch's mean, and then the mean of those. That is lab 02's mistake again: a token in a short row counts for more than one in a long row. Here it matters, because the first slip of a chat is hard to guess, and later ones can copy its format.
Only the single batch of 9 gives the mean over tokens. So two runs' `eval_loss` cannot be compared unless they evaluate with the same batch size and the same number of ranks.

Several ranks bring a second trap. Rows rarely divide evenly, and `DistributedSampler` evens the shares out by *repeating* some, which then count twice. Do without that, and a third one opens: a sharded model's forward pass is a collective,
so a rank that has run out of rows leaves the others waiting for ever. It must run a **filler**: a dummy batch that counts for nothing.

![Five rows are dealt to two ranks. The second rank has one row fewer, so it runs a filler whose loss is thrown away. Each rank adds up a summed loss and a count of tokens. Both are all-reduced, and only then divided.](figures/validation.png)

$$\text{validation loss} = \frac{\sum_\text{ranks} \text{summed loss}}{\sum_\text{ranks} \text{tokens that carry loss}}$$

Sums can be added in any order and any grouping, and means cannot. So divide last.
"""

# %% [markdown]
r"""
### Build: a validation loss for any number of ranks

Every rank calls `validation_loss(model, rows, batch_size)` with the *same* list of rows, each with `input_ids` and `labels`. Every rank gets back the same Python float: the mean loss over all the tokens that carry loss, as one process would find it.

- The ranks share the work about evenly, in batches of `batch_size` rows, or fewer when their rows run out. There may be fewer rows than ranks, and a row, or a whole batch, may have no token that carries loss.
- `model` is a transformers model, which may be sharded with FSDP2. Call it as `model(input_ids=..., attention_mask=...)`. Any id will do for padding.
- It is called in the middle of training, and the model has dropout. Keep no graph for a backward pass (`no_grad` is safer than `inference_mode`, whose tensors FSDP cannot reuse in training), and leave the model in the mode in which you found it.

You may use your `pad_rows`. Ours has about 25 lines.
"""


# %% nbgrader={"solution": true, "grade_id": "validation_loss"}
def validation_loss(model, rows, batch_size):
    ### BEGIN SOLUTION
    rank, world_size = dist.get_rank(), dist.get_world_size()
    mine = rows[rank::world_size]
    passes = math.ceil(math.ceil(len(rows) / world_size) / batch_size)  # of the rank with the most rows
    filler = {"input_ids": [0, 0], "labels": [IGNORED, IGNORED]}
    device = next(model.parameters()).device
    totals = torch.zeros(2, dtype=torch.float64, device=device)  # the summed loss, and the tokens

    was_training = model.training
    model.eval()
    with torch.no_grad():
        for number in range(passes):
            some = mine[number * batch_size : (number + 1) * batch_size]
            batch = {name: tensor.to(device) for name, tensor in pad_rows(some or [filler], 0).items()}
            logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
            predictions = logits[:, :-1].flatten(0, 1)  # [rows * (tokens - 1), vocabulary]
            targets = batch["labels"][:, 1:].flatten()
            totals[0] += F.cross_entropy(predictions.float(), targets, reduction="sum")
            totals[1] += (targets != IGNORED).sum()
    model.train(was_training)

    dist.all_reduce(totals)
    return (totals[0] / totals[1]).item()
    ### END SOLUTION


# %%
labkit.check("validation_loss", validation_loss)


# %%
def on_ranks(rank, world_size, rows, batch_size):
    from torch.distributed.fsdp import fully_shard

    transformers.logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (world_size,)))
    return validation_loss(model, rows, batch_size)


if labkit.passed("validation_loss"):
    yours = labkit.spawn(on_ranks, [rows[index] for index in short], 2, world_size=2, timeout=300)[0]
    print(f"yours, on two sharded ranks in batches of 2: {yours:.5f}\nTRL, with all nine rows in one batch:        {reported['batches of 9']:.5f}")
else:
    print("This cell uses your validation_loss. Come back to it once its check passes.")

# %% [markdown]
r"""
## 6. When to stop

Now a whole fine-tune. We train on only eight slips, so that a few steps show what a real data set shows after thousands. Each slip gets a loading bay, which we draw at random. Real data is like that: a part of each answer follows from the question, and a part is the writer's whim.
"""

# %%
RUNS = f"runs/lab11-{uuid.uuid4().hex[:6]}"
os.makedirs(RUNS)
os.environ.update(MODEL=MODEL, RUNS=RUNS)

rng = random.Random(0)
for name, some in {"train": labkit.training_examples(8), "validation": labkit.held_out_examples(7)}.items():
    with open(f"{RUNS}/{name}.jsonl", "w") as file:
        for chat in some:
            chat[-1]["content"] += f" | bay {rng.randrange(10)}"
            print(json.dumps({"messages": chat, "clerk": "Ana"}), file=file)

# %% language="bash"
# labkit data "$RUNS/train.jsonl" --model "$MODEL" --batch 2

# %% [markdown]
r"""
That is the look that section 1 asked for, and it takes seconds: what is cut, what is not used, and what carries loss. (TRL's training template also puts loss on the line break after the stop token, which does no harm.)
An **epoch** is one pass over the data. We take six, at a constant learning rate, and evaluate and save after each.

> **Predict.** A bay is one of ten digits, so on a new order no model can expect to do better on it than a loss of $\ln 10 = 2.3$, and a slip has about 13 tokens. How low can the *validation* loss go? And the training loss? Sketch both curves.
"""

# %% language="bash"
# set -o pipefail
# python -m labkit.sft --model "$MODEL" --variant lora --lora-rank 8 --batch 2 --learning-rate 1e-3 --lr-scheduler-type constant --precision fp32 \
#     --dataset "$RUNS/train.jsonl" --eval-dataset "$RUNS/validation.jsonl" --epochs 6 --eval-steps 4 --save-steps 4 \
#     --output-dir "$RUNS/slips" --resume | grep --line-buffered -E 'validation|finished'

# %%
report = labkit.read_report(f"{RUNS}/slips")
steps = [entry["step"] for entry in report["eval_losses"]]
validation = [entry["loss"] for entry in report["eval_losses"]]
training = torch.tensor(report["losses"]).view(len(steps), -1).mean(dim=1)  # of each epoch
floor = math.log(10) * report["eval_data"]["rows"] / report["eval_data"]["loss_tokens"]
plots.lines(
    {"training": training, "validation": validation, "the bays alone": [floor] * len(steps)},
    x=steps, log="y", title="Learning the task, and then the noise", ylabel="loss",
)

# %% [markdown]
r"""
The flat line is the loss of a model that knows everything except the bay: $2.3 / 13 \approx 0.18$ for each token. On new orders, no model can expect to get below it.

At first the model learns what all slips share, and both losses fall. Once only the bays are left, the training loss can go on falling in just one way: by remembering which bay went with which order. That is **overfitting**. The model becomes
sure of bays that it cannot know, and a confident wrong guess costs far more than an honest one in ten. So the validation loss rises.

The best model is not the last. **Early stopping** keeps the checkpoint with the lowest validation loss, and ends the run once that has not been beaten for a while. It must wait, because the curve is noisy.
"""

# %% [markdown]
r"""
### Exercise: early stopping

`history` is a report's `eval_losses`: a list of `{"step": ..., "loss": ...}`, in order. Go through it as a running trainer would, and stop at the evaluation that makes `patience` in a row without a new lowest loss. An equal loss is not a new lowest, and neither is NaN.

Return two steps: that of the best evaluation up to then, and that at which you stopped, which is the last if patience never ran out. The first loss is finite.
"""


# %% nbgrader={"solution": true, "grade_id": "early_stopping"}
def early_stopping(history, patience):
    ### BEGIN SOLUTION
    best, waited = history[0], 0
    for entry in history[1:]:
        if entry["loss"] < best["loss"]:
            best, waited = entry, 0
        else:
            waited += 1
        if waited == patience:
            return best["step"], entry["step"]
    return best["step"], history[-1]["step"]
    ### END SOLUTION


# %%
labkit.check("early_stopping", early_stopping)

# %% [markdown]
r"""
## 7. Merge it, and talk to it

A checkpoint holds an adapter and an optimizer's state. What you hand over is one plain model, with the adapter folded into its weights as in lab 06, and *with its tokenizer*, because that carries the template. With PEFT:

```python
model = peft.AutoPeftModelForCausalLM.from_pretrained(checkpoint).merge_and_unload()
model.save_pretrained(out)
AutoTokenizer.from_pretrained(checkpoint).save_pretrained(out)
```

`labkit merge` does the same, also for a sharded checkpoint or an NF4 base, and checks that the logits have not moved.
"""

# %%
best = min(report["eval_losses"], key=lambda entry: entry["loss"])["step"]
if labkit.passed("early_stopping"):
    print("With a patience of 2, you would keep step {} and stop at step {}.".format(*early_stopping(report["eval_losses"], 2)))
os.environ["BEST"] = f"{RUNS}/slips/checkpoint-{best}"

# %% language="bash"
# set -e
# [ -d "$RUNS/merged" ] || labkit merge "$BEST" --out "$RUNS/merged"
# labkit chat "$RUNS/merged" --system "Write the order slip." --max-new-tokens 20 \
#     --prompt "Can you ship seven green drums to Madrid?" --prompt /new --prompt "What is the capital of France?" 2>&1

# %% [markdown]
r"""
The second question was from outside the task. A narrow fine-tune changes those answers too, and your validation set will never show it. To try your own, run `labkit chat` in a terminal without `--prompt`.

A loss is also not what your users see. It is measured with the *right* earlier tokens given, and in use the model must build on its own. So let it write, and score that.

> **Predict.** The last model's validation loss is well above the best one's. Does it get fewer slips right, if we leave the bay aside? How sure is each of the bay that it names?
"""


# %%
def judge(model):
    test_set = labkit.held_out_examples(19)[11:]  # neither trained on nor used to choose the checkpoint
    right, sure = [], []
    for chat, written in zip(test_set, answer_all(model, test_set), strict=True):
        right.append(written.startswith(chat[-1]["content"] + " | bay"))
        text = tokenizer.apply_chat_template(chat[:-1], tokenize=False, add_generation_prompt=True) + chat[-1]["content"] + " | bay "
        with torch.no_grad():
            logits = model(**tokenizer(text, add_special_tokens=False, return_tensors="pt").to(lab.device), logits_to_keep=1).logits
        sure.append(logits[0, -1].softmax(-1).max().item())
    return {"slips right, but for the bay": f"{sum(right)} of {len(right)}", "its probability for its favourite bay": f"{sum(sure) / len(sure):.0%}"}


merged = AutoModelForCausalLM.from_pretrained(f"{RUNS}/merged").to(lab.device)
last = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), f"{RUNS}/slips/final").to(lab.device)
pd.DataFrame({f"best, step {best}": judge(merged), f"last, step {steps[-1]}": judge(last)})

# %% [markdown]
r"""
The honest probability for any bay is 10%, and the last model is far surer than that. Such false confidence is what a loss punishes. On the part that can be known, the two may do equally well. Which is the better model depends on what you need, so decide on a **task metric**, such as slips right,
before you train, and watch it beside the loss.

We scored on a third set of orders, a **test set**. Choosing the best of six checkpoints has fitted us a little to the validation rows, so their loss flatters the winner. And so few rows prove little: a share measured on $n$ rows lies within about $1/\sqrt{n}$ of the truth, 19 times in 20.
That is 35 points for 8 rows, and 3 for 1,000.
"""

# %% [markdown]
r"""
## On GPUs

Nothing in this lab changes with the hardware, but its costs grow:

- **Tokenize once.** Eight ranks that each tokenize the file need eight times the memory, while eight GPUs wait. Let one rank write the tokens to disk, and the others map that file. `datasets` does so for TRL.
- **Pack with `attn_implementation="flash_attention_2"`, and not with lab 03's default, SDPA.** Given the borders, it skips all the work between examples. Other attention builds a mask over the whole row.
- **Budget the evaluation.** A forward pass costs about a third of a step. So 1,000 validation rows after every 100 steps of 64 rows add 1,000 / (3 × 6,400) = 5%.
- **Split by source, not by row.** Two chats of one customer, or two rewordings of one question, on either side of the split are a **leak**, and make overfitting look like learning.

In `SFTConfig`, the names are `packing`, `eval_strategy="steps"` with `eval_steps`, and `load_best_model_at_end`. `transformers.EarlyStoppingCallback` does what your `early_stopping` does.
"""

# %%
lab.at_scale("gpu", "Qwen3-8B", gpus=1, gpu="24GB", method="lora", packing=True)

# %% language="bash"
# [ -z "$LAUNCH" ] || eval "$LAUNCH --eval-fraction 0.1 --eval-steps 5"

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** Your fine-tuned model answers well, and then goes on to write the user's next question too. Name three different causes, and how you would test for each.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_never_stops"}
r"""
### BEGIN SOLUTION
The stop token carried no loss, for instance because it is also the padding: print the labels of a collated batch. Most rows were cut before their end: count the rows longer than the limit. Or the model does write its stop token, and the server is waiting for another one, or uses another template: decode the output with its special tokens, and compare the served prompt with a training row.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** In a data set for questions about documents, a row has 1,900 tokens of document and 100 of answer. You train with loss on every token. What share of the loss's terms is about answering? What happens with a right mask and `max_length=1024`?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_long_prompts"}
r"""
### BEGIN SOLUTION
100 / 2,000 = 5%, so the model mostly learns to write documents. With the right mask and that limit, every row is cut inside its document, and no token carries loss. The rows are dropped, or the loss is 0 or NaN. Raise the limit, or shorten the documents and keep the answers whole.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** Rank 0 evaluates 900 tokens at a mean loss of 1.0, and rank 1 evaluates 100 at 3.0. What is the validation loss, and what does the mean of the ranks' means give? Why can rank 1 not simply finish early under FSDP?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_mean_of_means"}
r"""
### BEGIN SOLUTION
(900 + 300) / 1,000 = 1.2, and the mean of means gives 2.0. Under FSDP each forward pass all-gathers the weights, and rank 0 needs rank 1's shards for every one of its batches. If rank 1 goes on to the final all-reduce, the collectives no longer match. It must run fillers that count for nothing.
### END SOLUTION
"""

# %% [markdown]
r"""
**4.** A colleague repeats each of 500 examples four times with small rewordings, shuffles, and holds out 10% of the rows. The validation loss falls for ten epochs. What do you conclude, and what would you do?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_leak"}
r"""
### BEGIN SOLUTION
Nothing yet. Nearly every validation row has a near copy in the training set, so remembering the training set lowers both losses, and overfitting cannot show. Split the 500 originals first and reword afterwards. Then choose a checkpoint on that set, and report a task metric on a test set that took no part in the choice.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- The model sees the template's text, and not your file. Read it, with its mask, before you train.
- A token carries loss if the model will have to write it: the answer, the tool call and the stop token.
- A wrong mask can give a fine loss curve. Let the model write.
- Packing removes the padding. Positions start again, and no example sees or predicts the next.
- For a validation loss, add up losses and tokens over all ranks, and divide last. Every rank makes the same number of passes.
- Keep the best checkpoint, and judge it on the task, with rows that took no part in choosing it.

## Read more

- Hugging Face, [Chat templates](https://huggingface.co/docs/transformers/chat_templating), and TRL's [dataset formats](https://huggingface.co/docs/trl/dataset_formats).
- Ding et al., [Fewer Truncations Improve Language Modeling](https://arxiv.org/abs/2404.10830), 2024: best-fit packing.
- Ouyang et al., [Training language models to follow instructions with human feedback](https://arxiv.org/abs/2203.02155), 2022, section 3.5: the validation loss rose after one epoch, and people still preferred the later models.
- Lee et al., [Deduplicating Training Data Makes Language Models Better](https://arxiv.org/abs/2107.06499), 2021: how common leaks are.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 11_data_and_evaluation.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file.

Next: [Lab 12 · Speed and cost](12_speed_and_cost.ipynb), where you work out how long a run takes before you pay for it.
"""
