# %% [markdown]
r"""
# Lab 11 · Data and evaluation

**What exactly does a row teach the model? And how do you know that it worked?**

So far you were given the tokens, and a run was right if it matched one process. At work, you must make the tokens yourself, and you must show that the model has become better.

On the way from your file to the loss, a row passes through a chat template, a loss mask, a length limit and padding. Each of these can go wrong without an error message. In this lab you build them, and break them on purpose on a real model.
Then you learn to evaluate a run: on rows that the model has never seen, and on the skills that it had before.

*You need:* labs 02, 05 and 06. *It takes:* 5 hours of your time. The computer needs 3 minutes.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import json
import math
import os
import random
import re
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

A data file holds conversations. Each conversation is a list of messages, and each message has a *role*, such as `user` or `assistant`. But a language model knows nothing about roles.
It reads one sequence of tokens, and predicts the next token. So something must write the roles *into* the text.

![Three messages go through a chat template and become one text with markers between the turns. The tokenizer turns that into token ids, and a mask says which of them carry loss.](figures/pipeline.png)

That is the job of the **chat template**. It is a small program in the template language Jinja, and it is stored with the model's tokenizer. The next cell prints SmolLM2's template.
It also prints the text that the template makes from one row of lab 00's task, in which a customer's request becomes an order slip. To turn a conversation into this text is called *rendering* it.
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
`<|im_start|>` and `<|im_end|>` are **special tokens**. Each is a single token, which was added to the vocabulary to mark where a message starts or ends. This layout is called ChatML.
Llama, Gemma and Mistral each use a different layout. A model works well only with the layout that it was trained on.

When you *use* the model, you give the template the conversation so far, and set `add_generation_prompt=True`. The text then ends with the **generation prompt**, which is the opening of a new message from the assistant.
The model continues the text from there, until it writes its **stop token**, `<|im_end|>`. The stop token is also called the end-of-sequence token, or EOS.
"""

# %%
print(repr(tokenizer.apply_chat_template(slip[:-1], tokenize=False, add_generation_prompt=True)))

# %% [markdown]
r"""
Real conversations hold more than text. In the next one, the assistant makes a **tool call**, which means that it asks the surrounding program to run a function. The program returns the result as a message with the role `tool`.

> **Predict.** We give this conversation to the same template. Will that raise an error? If not, what would the model learn to write after the user's first question?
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
There is no error, but the tool call is missing from the text. The model would learn to answer that question with an empty message.

A template prints only the fields that its author thought of, and it drops the other fields without a warning. Some templates drop the system message. Others drop the reasoning that some models write before they answer.
So **always read a few rendered rows before you train.**
"""

# %% [markdown]
r"""
### Exercise: render a conversation

Write a template in plain Python that keeps the tool calls. Return the text of `messages` in ChatML, as in the outputs above, with a line break after each `<|im_end|>`. Do not add a message of your own, and do not change a message's text.

A message from the assistant may have a list `tool_calls`. Its `content` may then be empty, or `None`. Write each call directly after the content, as the JSON of the call's `function`, with the default spacing of `json.dumps`:

```
<|im_start|>assistant
One moment.<tool_call>{"name": "stock", "arguments": {"goods": "lamps"}}</tool_call><|im_end|>
```

The model should learn to write `Malmö`, and not `Malm\u00f6`, so keep such letters unchanged in the JSON. If `add_generation_prompt` is true, end the text with the generation prompt.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Look at the rendered rows above. Which pieces of text stand before and after every message's content? Which keys can a message lack, and which value can be `None`?

### Hint 2

Build the text one message at a time. Write the start token, the role and a line break. Then write the content, or nothing if it is `None`. Then write each tool call between its two tags, and end with the end token and a line break.
`json.dumps` has an option called `ensure_ascii`.

### Hint 3

One user message, "Hi", with `add_generation_prompt`, gives this text, where each `\n` is a line break:

`<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n`

Most messages have no key `tool_calls`, so read it with `dict.get` and a default. A message can have several calls, and nothing stands between them.

### Why the answer works

Every message has the same frame, whatever its role. The tool calls are inside the assistant's frame, because the model must learn to write them. The generation prompt is simply the opening of that frame, with no content and no end.
"""

# %% [markdown]
r"""
Real templates are written in Jinja and not in Python, so that any server can run them, in any programming language. The next cell has the same template in Jinja, and from now on our tokenizer uses it.
The two `generation` tags print nothing. The next section explains what they are for.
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
A real template for tools also writes each function's **schema** into the system message. The schema lists the function's name and its arguments. That is how a model can call a function that it has never seen in training.
In a data file, the schemas are in a column called `tools`.
"""

# %% [markdown]
r"""
## 2. Which tokens carry loss

We say that a token *carries loss* if the loss includes the model's prediction of that token. Training makes the model better at writing exactly those tokens. So there is one rule: **a token carries loss if the model will have to write it.**
The model only has to read all the other tokens.

The choice of tokens is called the **loss mask**. It is stored in `labels`, which is a copy of `input_ids` with -100 at every token that carries no loss.

![A row of tokens above a row of labels. The labels of the prompt are minus 100, and those of the answer and its stop token equal the tokens. Arrows show that each position predicts the label one place to its right.](figures/labels.png)

$$\text{loss} = -\frac{1}{|M|} \sum_{t \in M} \log p(x_t \mid x_1 \ldots x_{t-1}) \qquad M: \text{the tokens that carry loss}$$

In words: for each token in the mask, take the probability that the model gave it after reading the earlier tokens. The loss is the mean of the negative logarithms of those probabilities. Two points often cause confusion:

- Each label is at the *same position as its own token*. The prediction for that token comes from the position before it. If you pass `labels=` to a transformers model, the model does this shift itself, so you must not.
  If you compute the loss from the logits, as in lab 02, you must do the shift.
- A token that carries no loss is still read. The answer attends to it, and gradients flow back through it.

> **Predict.** Go through the conversation `with_tool`. Should the tool call carry loss? Should the tool's reply? Should `<|im_start|>assistant`? Which of the seven `<|im_end|>` should?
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
- The tool call carries loss, because the model has to write it.
- The tool's reply does not, because the *program* writes it. If it carried loss, the model would learn to invent the stock instead of looking it up.
- `<|im_start|>assistant` does not, because the template writes it, as the generation prompt.
- The three `<|im_end|>` that end the assistant's messages do, because the model must learn when to stop.

One forward pass trains all three of the assistant's messages. Attention is causal, so each message sees exactly the messages before it, as it will when the model is used.
"""

# %% [markdown]
r"""
### Exercise: the loss mask

Most templates have no `generation` tags, so you must make the mask without them. Return `{"input_ids": ..., "labels": ...}`, with two lists of equal length. They cover the whole conversation, rendered with the template of the *given* tokenizer.

- In each message from the assistant, the loss starts right after the generation prompt. It continues up to and including the stop token, `tokenizer.eos_token_id`. Anything that the template prints after the stop token carries no loss.
- A message from the assistant that has `"weight": 0` carries no loss. With that, you can keep a wrong answer in a conversation, and train only on the correction that follows it.
- The template may not be ChatML, and the user may say exactly the same words as the assistant.

You can rely on one property of the template. If you render only the first few messages, you get the beginning of the whole conversation's tokens. That is also true if you add the generation prompt, when the next message is the assistant's.

`tokenizer.apply_chat_template(messages, add_generation_prompt=...)["input_ids"]` renders and tokenizes in one call. If you tokenize the rendered text yourself, pass `add_special_tokens=False`.
Many tokenizers add a begin-of-text token at the start, but their templates have already printed one.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

How many tokens come before the answer in message number `i`? Think of the prompt that you would give the model if you wanted it to write that answer.

### Hint 2

Tokenize the whole conversation once, and start with labels that are all -100. For each assistant message that counts, tokenize the messages *before* it, with the generation prompt. The length of that is the position where the answer starts.
The answer ends at the first stop token from that position on. Copy the tokens of that range into the labels.

### Hint 3

The whole conversation has the tokens [1, 7, 8, 2, 1, 9, 40, 41, 2, 5], and the stop token is 2. The user's message with the generation prompt gives [1, 7, 8, 2, 1, 9], so the answer starts at position 6.
The first 2 from there on is at position 8. So positions 6, 7 and 8 get the labels 40, 41 and 2, and all the others get -100. A list's method `index` can start its search at a given position.

### Why the answer works

The template itself tells you where each answer starts, so the code needs no knowledge of the layout, and repeated words cannot confuse it. The search for the stop token starts at the answer, so it skips the stop tokens of the earlier messages.
"""

# %% [markdown]
r"""
A template with the property that you relied on is called **prefix-preserving**. Not every template has it. Qwen3's template deletes the reasoning from earlier answers as soon as a new question arrives. So the text of a message depends on what follows it.
For such models, TRL has its own *training templates*, which have the `generation` tags and keep the reasoning.
"""

# %% [markdown]
r"""
## 3. What a wrong mask teaches

Here are three common mistakes. Each of them takes only one line of code.

| mistake | how it happens |
| --- | --- |
| no loss on the stop token | Many tokenizers, including SmolLM2's, use the stop token for padding. The code then masks every token that equals the padding token, and so also masks the real stop token. |
| cut short | The row is longer than `max_length`, so its end is cut off. This is called **truncation**. But the answer is at the end of the row. |
| labels shifted twice | You shift the labels by one position, because the formula seems to ask for that. Then the model shifts them again. |

We fine-tune the real model on the order slips four times: once correctly, and once with each mistake. To keep the runs short, only the upper half of the layers gets LoRA adapters. The backward pass can then stop halfway through the model.

> **Predict.** The right answer to one order is `Tokyo | bowls | 4`. For each mistake, write down what the model will answer instead. Will the training loss show you which runs are wrong?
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
The loss falls steeply in every run, because every model learns exactly what its labels teach. Two of the three wrong runs end as close to 0 as the right run. (Each step has only one row, so one hard row shows as a spike.
If you are offline, the tiny model starts from random weights, and learns nothing in 12 steps. You can read the real results in the course's executed notebook.)

- **No loss on the stop token.** The model writes the right slip, and then continues. Before this training, the model *knew* how to stop. But the stop token was never a training target, so its probability fell while that of other tokens rose.
- **Cut short.** The model starts the slip correctly, but it has never seen how a slip ends. In a real data set, only the longest rows are cut. The model then never sees a long answer end, and may fail to stop after one.
- **Labels shifted twice.** The model was taught to predict the token *after* the next one, so it skips tokens. It can also get stuck by jumping from one `|` to the next. Here the curve does give you a warning. A pretrained model should not *start* with the loss of random guessing,
  which is $\ln 49{,}152 = 10.8$ for this vocabulary.

The training loss is measured against the labels, so it cannot tell you whether the labels are right. To find that out, look at the labels, or let the model write some answers.
"""

# %% [markdown]
r"""
### Exercise: a collator

Rows have different lengths, but a batch must be one rectangular tensor. A **collator** is a function that pads the rows to the length of the longest, and stacks them. Return a dict of three `torch.long` tensors, each of the shape `[rows, longest]`:

- `input_ids` holds the tokens, padded on the right with `pad_id`.
- `attention_mask` is 1 for a real token, and 0 for padding.
- `labels` holds the rows' labels, and the padding carries no loss.

`pad_id` may be the same as the stop token. Do not change `rows`.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

If `pad_id` is the stop token, can you tell padding from a real token by its value? What else tells you where a row's padding starts?

### Hint 2

Find the length of the longest row. Then pad three lists for each row, and decide by the row's *length* alone. Pad the tokens with `pad_id`, a list of ones with zeros, and the labels with `IGNORED`.
Make new lists with `+`, because `+=` and `extend` would change the given rows.

### Hint 3

The longest row has 4 tokens, and `pad_id` is 2. One row has the tokens [5, 6, 2] and the labels [-100, 6, 2]. Its padded tokens are [5, 6, 2, 2], its attention mask is [1, 1, 1, 0], and its labels are [-100, 6, 2, -100].
The first token carries no loss, but its attention mask is still 1, because the model must read it.

### Why the answer works

The padding is found by position, so a real stop token keeps its label and stays visible. The attention mask and the labels answer different questions: which tokens the model may read, and which tokens it must learn to write.
"""

# %% [markdown]
r"""
## 4. Padding, and packing

Padding carries no loss, but it goes through every layer like any other token, so it costs time. How much time it wastes depends on the rows' lengths. Real data usually has many short conversations and a few very long ones.
To imitate that, our customers now place anything from one order to fourteen in a conversation.

> **Predict.** We take these conversations in shuffled batches of 8. What share of all the computed tokens is padding?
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
More than half is padding. Every row of a batch is padded to the longest one, and a larger batch is more likely to contain a very long row. So the larger the batch, the more it wastes.

**Packing** avoids this. It puts several examples one after the other into one row of a fixed length. Until now, a row was one example, and that is still true of `rows` in the code. A *packed row* holds several examples.

![Six examples of different lengths, each padded to the longest, fill six rows that are half empty. Packed, the same six fill three rows. In a packed row the positions start from zero again at each example.](figures/packing.png)

To find the smallest possible number of packed rows is called the bin-packing problem, and it is very slow to solve exactly. But a simple rule comes very close. The rule is called **best fit decreasing**.
Take the examples from the longest to the shortest. Put each one into the fullest row that still has room for it. If no row has room, start a new row.
"""

# %% [markdown]
r"""
### Exercise: pack

`lengths` holds the number of tokens of each example. Return a list of packed rows, where each row is a list of indices into `lengths`. Every example must be in exactly one row, and may not be split.
No row may hold more than `capacity` tokens. Use no more rows than best fit decreasing uses. No example is longer than `capacity`.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

You must go through the examples by length, but return their original indices. What should you sort? And what must you know about each row, to find the fullest one that has room?

### Hint 2

Sort the *indices* by their lengths, longest first. Keep a list of rows, and a second list with the free room in each row. For each index, find the rows whose room is at least the example's length.
Choose the one among them with the least room, or start a new row if there is none.

### Hint 3

Take the lengths [2, 7, 3, 6] and the capacity 10. In order of length, the indices are 1, 3, 2, 0. Index 1 starts a row, which leaves room for 3. Index 3 does not fit there, so it starts a second row, which leaves room for 4.
Index 2 fits into both, and goes into the first, which it fills exactly. Index 0 goes into the second. The result is [[1, 2], [3, 0]].

### Why the answer works

The long examples are the hardest to place, so they go first, and the short ones then fill the gaps. Choosing the fullest row keeps the large gaps free for later examples.
"""

# %% [markdown]
r"""
TRL's function `pack_dataset` uses the same rule. The next cell shows how many tokens it saves.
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
Packing has one more advantage. Every rank gets about the same number of tokens, so no rank waits long for the others at the all-reduce. But packing also changes two things that you must take care of.

First, a step now holds several times as many examples, so an epoch has that many times fewer steps. Choose the batch size and the learning rate schedule with that in mind.

Second, the examples in one packed row must not attend to each other. transformers finds the boundaries between them from `position_ids`, which start again at 0 for each example. It then keeps the attention inside each example.
As you saw in lab 10, this works only if you pass **no** `attention_mask`, and set `use_cache=False`.
"""

# %% [markdown]
r"""
### Exercise: join a pack

`rows` holds the examples of one packed row. Join them in their order, and return a dict with exactly three keys: `input_ids`, `position_ids` and `labels`. Each is a `torch.long` tensor of the shape `[1, tokens]`. Do not change `rows`.

The model's summed loss on the packed row must equal the sum of its losses on the separate examples. Some examples are plain text, and not conversations. In those, every token has a label, including the first token.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

In the packed row, which position predicts the first token of the second example? When that example stood alone, did any position predict its first token?

### Hint 2

Join the examples' tokens. Give each example position ids that count from 0. Join the labels too, but replace the *first* label of every example with `IGNORED`.
Otherwise the last token of one example would be trained to predict the start of an unrelated example.

### Hint 3

Take two plain texts, [5, 6, 7] and [8, 9], whose labels equal their tokens. The packed tokens are [[5, 6, 7, 8, 9]], the position ids are [[0, 1, 2, 0, 1]], and the labels are [[-100, 6, 7, -100, 9]].
Note the outer brackets, which give each tensor one row.

### Why the answer works

The position ids separate the examples in attention. But the model's shift of the labels knows nothing about those boundaries. Masking each example's first label removes the only predictions that would cross a boundary.
"""

# %% [markdown]
r"""
## 5. A validation loss that is right

The training loss shows how well the model does on the rows that it trains on, and the model can simply memorise those. You care about new rows. So keep some rows out of the training, and measure the same loss on them. These rows are called the **validation set**.

That sounds too simple to go wrong. The next cell uses TRL's trainer to compute the validation loss of nine conversations, before any training. It also shows the trainer's settings for the loss mask and the length limit.

> **Predict.** The model and the nine rows are the same both times, and only the batch size changes. Will the validation loss change?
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
It does change. The trainer takes the mean of each batch, and then the mean of those means. That is the mistake of lab 02 again: a token in a short row counts more than a token in a long row.
It makes a difference here, because the first slip of a conversation is hard to predict, while the later slips can copy its format.

Only the single batch of 9 gives the true mean over the tokens. So you can compare the `eval_loss` of two runs only if both evaluate with the same batch size and the same number of ranks.

With several ranks, there are two more traps:

- The rows seldom divide evenly among the ranks. `DistributedSampler` makes the shares equal by *repeating* some rows, and those rows then count twice.
- If you do not repeat any rows, some ranks have fewer batches than others. But the forward pass of a sharded model contains collectives. So a rank that has finished its rows leaves the other ranks waiting for ever.

The solution is that such a rank runs a **filler** batch. A filler has some dummy tokens, and none of them carries loss.

![Five rows are dealt to two ranks. The second rank has one row fewer, so it runs a filler whose loss is thrown away. Each rank adds up a summed loss and a count of tokens. Both are all-reduced, and only then divided.](figures/validation.png)

$$\text{validation loss} = \frac{\sum_\text{ranks} \text{summed loss}}{\sum_\text{ranks} \text{tokens that carry loss}}$$

You can add up sums in any order and in any groups, and the result is the same. That is not true of means. So add up the losses and the tokens, and divide only once, at the end.
"""

# %% [markdown]
r"""
### Build: a validation loss for any number of ranks

Every rank calls `validation_loss(model, rows, batch_size)` with the *same* list of rows. Each row has `input_ids` and `labels`. Every rank must return the same Python float: the mean loss over all the tokens that carry loss, as one process would compute it.

- The ranks share the rows about evenly. Each rank takes `batch_size` rows at a time, or fewer when its rows run out.
- There may be fewer rows than ranks. A row, or a whole batch, may have no token that carries loss.
- `model` is a transformers model, and it may be sharded with FSDP2. Call it as `model(input_ids=..., attention_mask=...)`. You can use any token id for padding.
- Your function is called in the middle of training, and the model has dropout. The evaluation must run without dropout. Afterwards, the model must be in the same mode as before.
- Autograd must record nothing. Use `torch.no_grad`, and not `torch.inference_mode`, because FSDP cannot use tensors from that mode in later training.

You can call your `pad_rows`. Our answer has about 25 lines.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Every rank must make the same number of forward passes. Can each rank work out that number without any message? What does a rank give the model when it has no rows left?

### Hint 2

Give each rank every `world_size`-th row. The rank with the most rows decides the number of passes. In each pass, take this rank's next batch, or one filler row if there is none.
Shift the logits and the labels by one position, and add the *summed* loss and the number of counted tokens to two totals. After the loop, all-reduce the totals, and divide.

### Hint 3

Take 9 rows, 2 ranks and `batch_size` 2. Rank 0 has 5 rows, and rank 1 has 4. Five rows need 3 passes, so rank 1 runs a filler in its third pass. A filler can be two tokens whose labels are both -100. It adds 0 to both totals.

1. Remember `model.training`, and switch the model to evaluation mode.
2. Run the passes under `no_grad`. Count the tokens *after* the shift.
3. Restore the mode, all-reduce the two totals, and return their quotient with `.item()`.

### Why the answer works

All the ranks see the same list, so they compute the same number of passes, and their collectives match. A filler has no counted tokens, so it changes neither total. Dividing once at the end gives every token the same weight, for any batch size and any number of ranks.
"""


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

Now we run a whole fine-tune. We train on only eight slips, so that a few steps show the same effects that a real data set shows after thousands of steps.

We add one more field to each slip: the number of a loading bay, which we choose at random. Real data is like that too. One part of each answer follows from the question, and another part is the writer's free choice, which no model can predict.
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
`labkit data` gives you the look at the data that section 1 recommended, and it takes only seconds. It shows how many rows are truncated, which fields are not used, and which tokens carry loss.
(TRL's training template also puts loss on the line break after the stop token. That does no harm.)

We train for six epochs, with a constant learning rate. After each epoch, we evaluate the model and save a checkpoint.

> **Predict.** A bay is one of ten digits. So on a new order, the best that any model can do for that token is a loss of $\ln 10 = 2.3$. A slip has about 13 tokens. How low can the *validation* loss go? How low can the training loss go? Sketch both curves.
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
The flat line is the loss of a model that predicts everything perfectly except the bay. That loss is $2.3 / 13 \approx 0.18$ for each token. On new orders, no model can expect to do better. The training loss can go below the line, and down to 0.

At first, the model learns what all the slips have in common, and both losses fall. Then only the bays are left. The only way to lower the training loss further is to memorise which bay belonged to which training order. This is called **overfitting**.
The model becomes confident about bays that it cannot know. A confident wrong guess has a much higher loss than an honest one in ten, so the validation loss rises.

So the last checkpoint is not the best one. **Early stopping** keeps the checkpoint with the lowest validation loss, and ends the run when several evaluations in a row have not improved on it.
That number of evaluations is called the *patience*. It should be more than one, because the curve is noisy.
"""

# %% [markdown]
r"""
### Exercise: early stopping

`history` is a list of evaluations in their order, like a report's `eval_losses`. Each is a dict `{"step": ..., "loss": ...}`. Go through the list as a running trainer would. Stop as soon as `patience` evaluations in a row have not had a new lowest loss.
A loss that equals the lowest is not a new lowest, and neither is NaN. The first loss is always finite.

Return two step numbers. The first is the step of the best evaluation up to the stop. The second is the step at which you stopped. If the patience never runs out, you stop at the last step.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

As you go through the list, which two things must you remember? When does each of them change?

### Hint 2

Remember the best evaluation so far, and the number of evaluations since then. Start with the first evaluation as the best. If a loss is strictly lower than the best one, it becomes the best, and the count goes back to 0.
Otherwise the count grows by 1. Return when the count reaches the patience.

### Hint 3

The losses at the steps 10, 20, 30, 40, 50, 60 are 5, 6, 3, 4, 4, 1, and the patience is 2. After each of these, the count is 0, 1, 0, 1, 2. So you stop at step 50, and return 30 and 50.
A running trainer never sees the loss of 1. Every comparison with NaN is false, so a test with `<` needs no special case for NaN.

### Why the answer works

The count measures how long the run has gone without improving on its *best* loss, and not on its previous one. The strict comparison treats both a tie and a NaN as no improvement.
"""

# %% [markdown]
r"""
## 7. Duplicates and leakage

A validation loss is useful only if the model has not trained on the validation rows. That is harder to ensure than it sounds, because real data sets are full of **duplicates**. The same question was asked twice, or the same page was collected from two web sites.
Often the copies differ a little, in a capital letter, a comma or a greeting. These are called *near-duplicates*.

Duplicates cause two problems:

- Inside the training set, a repeated example is trained on more often than the others, so the model tends to memorise it.
- If you split the rows at random, one copy can land in the training set and another in the validation set. This is called **leakage**, or contamination.

The next cell shows what leakage does. It loads two checkpoints of our run: the best one, and the last one, which has overfitted. It evaluates both on two validation sets. One is our clean set.
The other holds near-duplicates of the eight training rows, in which the customer first says "Hello".

> **Predict.** For each of the two validation sets, which checkpoint has the lower loss?
"""

# %%
def read_chats(name):
    with open(f"{RUNS}/{name}.jsonl") as file:
        return [json.loads(line)["messages"] for line in file]


def with_greeting(chat):
    system, user, assistant = chat
    return [system, user | {"content": f"Hello. {user['content']}"}, assistant]


@torch.no_grad()
def loss_on(model, chats):
    """The mean loss over the tokens of all the answers. The chats form one batch, so that mean is exact."""
    encoded = [encode(chat) for chat in chats]
    ids, labels = ([torch.tensor(row[name]) for row in encoded] for name in ["input_ids", "labels"])
    ids = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)  # Padding on the right needs no attention mask.
    labels = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=IGNORED)
    return model(ids.to(lab.device), labels=labels.to(lab.device)).loss.item()


best = min(report["eval_losses"], key=lambda entry: entry["loss"])["step"]
BEST, LAST = f"best, step {best}", f"last, step {steps[-1]}"
base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
tuned = peft.PeftModel.from_pretrained(base, f"{RUNS}/slips/checkpoint-{best}", adapter_name="best")
tuned.load_adapter(f"{RUNS}/slips/final", adapter_name="last")  # One model can hold several adapters.
tuned.to(lab.device).eval()


def for_both_checkpoints(measure):
    results = {}
    for adapter, name in {"best": BEST, "last": LAST}.items():
        tuned.set_adapter(adapter)
        results[name] = measure(tuned)
    return results


clean, leaked = read_chats("validation"), [with_greeting(chat) for chat in read_chats("train")]
losses = for_both_checkpoints(lambda model: {"clean validation set": loss_on(model, clean), "leaked validation set": loss_on(model, leaked)})
pd.DataFrame(losses).round(3)

# %% [markdown]
r"""
(The clean set's losses are a little higher than the trainer's. The trainer also counts the line break after the stop token, which is easy to predict.)

The clean set prefers the best checkpoint, as it should. But the leaked set prefers the overfitted checkpoint, because that one has memorised the bays of these very orders.
So leakage makes the validation loss too low, and it also makes early stopping choose the wrong checkpoint.

Exact duplicates are easy to find, because their texts are equal. To find near-duplicates, we need a measure of how similar two texts are. The usual measure has three steps:

1. *Normalise* each text. Convert it to lower case, and keep only its words.
2. Collect the text's **n-grams**. An n-gram is a run of $n$ consecutive words. With $n = 2$, the text "send two red lamps" has three n-grams: "send two", "two red" and "red lamps".
3. Compare the two sets of n-grams, $A$ and $B$. Their **Jaccard similarity** is the number of n-grams that are in both sets, divided by the number that are in at least one:

$$J(A, B) = \frac{|A \cap B|}{|A \cup B|}$$

For example, "Hello. Send two red lamps!" has the same three n-grams, and also "hello send". So the similarity of the two texts is 3/4. Equal texts have the similarity 1, and unrelated texts have about 0.
"""

# %% [markdown]
r"""
### Exercise: find near-duplicates

`texts` is a list of strings. Return a list of all the pairs `(i, j)`, with `i < j`, for which the Jaccard similarity of the two texts' n-grams is at least `threshold`. The pairs may be in any order.

Use the given helper `words_of` to normalise a text. An n-gram that appears twice in one text counts only once. A text with fewer than `n` words has exactly one n-gram, which is the whole list of its words. This also holds for a text with no words. The order of the words in an n-gram matters.
"""

# %% tags=["setup"]
def words_of(text):
    """The text's words in lower case, without punctuation."""
    return re.findall(r"\w+", text.casefold())


# %% nbgrader={"solution": true, "grade_id": "near_duplicates"}
def near_duplicates(texts, n, threshold):
    ### BEGIN SOLUTION
    def ngrams_of(text):
        words = words_of(text)
        starts = range(max(1, len(words) - n + 1))  # a short text has one n-gram
        return {tuple(words[start : start + n]) for start in starts}

    ngrams = [ngrams_of(text) for text in texts]
    pairs = []
    for i in range(len(texts)):
        for j in range(i + 1, len(texts)):
            similarity = len(ngrams[i] & ngrams[j]) / len(ngrams[i] | ngrams[j])
            if similarity >= threshold:
                pairs.append((i, j))
    return pairs
    ### END SOLUTION


# %%
labkit.check("near_duplicates", near_duplicates)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Which Python type holds each item only once, and can compute an intersection and a union? How many n-grams does a text of 5 words have, when $n$ is 2?

### Hint 2

First turn every text into a set of n-grams, once. A list cannot be a member of a set, so make each n-gram a tuple of words. Then compare every text with every later text.
Divide the size of the two sets' intersection by the size of their union.

### Hint 3

Take $n = 2$, and the texts "a b c d", "A, b c e" and "a". The first has the n-grams (a, b), (b, c) and (c, d). The second has (a, b), (b, c) and (c, e). They share 2 n-grams, and have 4 in total, so their similarity is 0.5.
With the threshold 0.5, the result is [(0, 1)]. The third text is too short for a pair of words, so its one n-gram is the tuple `("a",)`. For sets, `&` is the intersection and `|` is the union.

### Why the answer works

Normalising removes the differences that do not matter, and n-grams keep the order of the words. One changed word affects at most $n$ n-grams, so a near-duplicate keeps most of them.
Every text has at least one n-gram, so the union is never empty.
"""

# %% [markdown]
r"""
Now we use your function on a data set like a real one. It has 300 different orders, and we add a copy of every fifth order. Half of the copies are exact, and the others are in capitals and have a greeting.
We shuffle the rows, and take the first 60 as the validation set.
"""

# %%
originals = [f"{request['content']} {slip['content']}" for _, request, slip in labkit.training_examples(300)]
copies = originals[::10] + [f"Hello! {text.upper()}" for text in originals[5::10]]
texts = originals + copies
random.Random(0).shuffle(texts)
VALIDATION_ROWS = 60


def leaks_among(pairs):
    """The validation rows that have a duplicate in the training set."""
    return {i for i, j in pairs if i < VALIDATION_ROWS <= j}


exact = [(i, j) for i in range(len(texts)) for j in range(i + 1, len(texts)) if texts[i] == texts[j]]
found = {"equal texts": exact}
if labkit.passed("near_duplicates"):
    found |= {f"similarity of {threshold} or more": near_duplicates(texts, 2, threshold) for threshold in [0.8, 0.4]}
print(f"We added {len(copies)} copies.")
pd.DataFrame({name: {"pairs found": len(pairs), "validation rows that leak": len(leaks_among(pairs))} for name, pairs in found.items()}).T

# %% [markdown]
r"""
A search for equal texts finds only half of the copies. With the threshold 0.8, your function finds all of them. With 0.4, it also finds many pairs of different orders that only share their wording.
So the right threshold depends on the data. Always read some of the pairs before you delete anything.

Remove the duplicates *before* you split the data. If you want to keep them, put all the copies of an example on the same side of the split. The same holds for rows that are related in other ways, such as several conversations with one customer.

Your function compares every pair of texts, which is too slow for millions of rows. The standard method for that size is called MinHash. It estimates the same similarity, and compares only the texts that are likely to be similar.
"""

# %% [markdown]
r"""
## 8. Merge it, and talk to it

A checkpoint holds an adapter and the optimizer's state. The people who use your model want one ordinary model, with the adapter merged into its weights as in lab 06. They also need *its tokenizer*, because the chat template is stored there. With PEFT, you write:

```python
model = peft.AutoPeftModelForCausalLM.from_pretrained(checkpoint).merge_and_unload()
model.save_pretrained(out)
AutoTokenizer.from_pretrained(checkpoint).save_pretrained(out)
```

The command `labkit merge` does the same. It also works for a sharded checkpoint and for an NF4 base, and it checks that the merged model gives the same logits as the adapter.
"""

# %%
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
To ask your own questions, run `labkit chat` in a terminal without `--prompt`. The second question above was not about orders, and we will come back to its answer in section 9.

Your users do not see a loss. They see what the model writes. The loss is measured with the *correct* earlier tokens given to the model. In real use, the model must continue from its own earlier tokens, including its own mistakes.
So you should also let the model write whole answers, and score those. Such a score is called a **task metric**. Ours is the number of slips that are right, apart from the bay.

> **Predict.** The last checkpoint has a much higher validation loss than the best one. Does it also get far fewer slips right? And how confident is each checkpoint about the bay that it names?
"""


# %%
test_set = labkit.held_out_examples(47)[7:]  # These orders were neither trained on nor used to choose the checkpoint.


@torch.no_grad()
def probability_of_favourite_bay(model, chat):
    text = tokenizer.apply_chat_template(chat[:-1], tokenize=False, add_generation_prompt=True) + chat[-1]["content"] + " | bay "
    logits = model(**tokenizer(text, add_special_tokens=False, return_tensors="pt").to(lab.device), logits_to_keep=1).logits
    return logits[0, -1].softmax(-1).max().item()


def on_the_task(model):
    written = answer_all(model, test_set)
    right = sum(answer.startswith(chat[-1]["content"] + " | bay") for chat, answer in zip(test_set, written, strict=True))
    confidence = sum(probability_of_favourite_bay(model, chat) for chat in test_set[:8]) / 8
    return {"slips right, apart from the bay": f"{right} of {len(test_set)}", "its probability for its favourite bay": f"{confidence:.0%}"}


pd.DataFrame(for_both_checkpoints(on_the_task))

# %% [markdown]
r"""
The honest probability for any bay is 10%, and the last checkpoint is much more confident than that. This false confidence is what raised its validation loss. So that loss has almost doubled, but the share of right slips has fallen much less. Forty rows are too few to be sure that it has fallen at all.
A loss does not tell you how well a model does its task. Decide on your task metric before you train, and watch it together with the loss.

We scored the model on a third set of orders, which is called a **test set**. We needed it because we used the validation set to choose the best of six checkpoints. The winner may have been lucky on those rows, so its validation loss is a little too optimistic.

A small test set proves little. If you measure a share on $n$ rows, then in 19 cases out of 20 the true share is within about $1/\sqrt{n}$ of your result. That is ±16 percentage points for our 40 rows, and ±3 for 1,000 rows.
"""

# %% [markdown]
r"""
## 9. What did the model forget?

Every set that we have used so far holds only order slips. But fine-tuning changes the weights for all inputs, so it can damage skills that the model had before. This is called **catastrophic forgetting**.
A validation set from your own task can never show it. To see it, you must evaluate on *other* tasks, both before and after the fine-tune.

We use sixteen simple questions, and measure two things. The first is how many the model answers correctly. The second is the **perplexity** of a correct answer, which is $e^\text{loss}$.
A perplexity of 5 means that the model is as unsure of each token as if it had to choose among 5 equally likely tokens. Lower is better, and 1 is perfect.

> **Predict.** We trained a small adapter for only 24 steps, on eight slips. Is that enough to damage the model's answers to these questions?
"""

# %%
facts = {
    "What is the capital of Italy?": ("The capital of Italy is", "Rome"),
    "What is the capital of Japan?": ("The capital of Japan is", "Tokyo"),
    "What is the largest planet?": ("The largest planet is", "Jupiter"),
    "What is the largest ocean?": ("The largest ocean is the", "Pacific"),
    "What colour is grass?": ("Grass is", "green"),
    "What colour is snow?": ("Snow is", "white"),
    "What is the opposite of hot?": ("The opposite of hot is", "cold"),
    "What is the opposite of up?": ("The opposite of up is", "down"),
    "Which language is spoken in Brazil?": ("The language of Brazil is", "Portuguese"),
    "Which day comes after Monday?": ("The day after Monday is", "Tuesday"),
    "Which month comes after March?": ("The month after March is", "April"),
    "Who wrote Romeo and Juliet?": ("It was written by William", "Shakespeare"),
    "What do bees make?": ("Bees make", "honey"),
    "What do cows give us to drink?": ("Cows give us", "milk"),
    "On which continent is Kenya?": ("Kenya is in", "Africa"),
    "What is frozen water called?": ("Frozen water is called", "ice"),
}
general = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": f"{opening} {word}."}] for question, (opening, word) in facts.items()
]


def on_general_questions(model):
    written = answer_all(model, general)
    right = sum(word.casefold() in words_of(answer) for (_, word), answer in zip(facts.values(), written, strict=True))
    return {"questions right": f"{right} of {len(general)}", "perplexity": round(math.exp(loss_on(model, general)), 1), "its first answer": written[0]}


with tuned.disable_adapter():
    results = {"before fine-tuning": on_general_questions(tuned)}
pd.DataFrame(results | for_both_checkpoints(on_general_questions)).T

# %% [markdown]
r"""
It is enough. The fine-tuned model gets fewer of the questions right, and its perplexity on the right answers is much higher. It has learned to write something like a slip, whatever it is asked. Nothing in our validation loss showed this.

If the model will only ever write slips, that may not matter. If it must keep its other skills, there are three common remedies:

- Mix general conversations into the training data. This is called *replay*.
- Change the weights less, with a lower learning rate or fewer steps.
- Keep the adapter separate from the base, and turn it on only for the task. `disable_adapter` gave us the original model back, exactly.

For a real model, measure forgetting on public benchmarks that have thousands of questions. The library lm-evaluation-harness runs many of them.
"""

# %% [markdown]
r"""
## On GPUs

Everything in this lab is the same on GPUs, but with a large model and a large data set, some costs start to matter:

- **Tokenize only once.** If eight ranks each tokenize the file, they need eight times the memory, and eight GPUs wait in the meantime. Let one rank write the tokens to disk, and let all the ranks read that file. With TRL, the library `datasets` does this for you.
- **For packing, use `attn_implementation="flash_attention_2"`,** and not the default, SDPA. Given the boundaries between the examples (`cu_seqlens`), FlashAttention computes no scores between different examples.
  The other implementations build a mask for the whole packed row, and compute all the scores.
- **Plan for the time that evaluation takes.** A forward pass costs about a third as much as a training step. Suppose that you evaluate 1,000 rows after every 100 steps of 64 rows. That adds 1,000 / (3 × 6,400), or about 5%, to the run.

In `SFTConfig`, the options for this lab are `packing`, `eval_strategy="steps"` with `eval_steps`, and `load_best_model_at_end`. The class `transformers.EarlyStoppingCallback` does what your `early_stopping` does.
"""

# %%
lab.at_scale("gpu", "Qwen3-8B", gpus=1, gpu="24GB", method="lora", packing=True)

# %% language="bash"
# [ -z "$LAUNCH" ] || eval "$LAUNCH --eval-fraction 0.1 --eval-steps 5"

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** Your fine-tuned model gives good answers, but then it continues and writes the user's next question too. Name three different causes, and say how you would test for each.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_never_stops"}
r"""
### BEGIN SOLUTION
The stop token carried no loss, for instance because it is also the padding: print the labels of a collated batch. Most rows were cut before their end: count the rows longer than the limit. Or the model does write its stop token, and the server is waiting for another one, or uses another template: decode the output with its special tokens, and compare the served prompt with a training row.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** A data set has questions about documents. Each row has 1,900 tokens of document and 100 tokens of answer. You train with loss on every token. What share of the tokens in the loss belongs to the answers?
What happens if you use the right loss mask, but set `max_length=1024`?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_long_prompts"}
r"""
### BEGIN SOLUTION
100 / 2,000 = 5%, so the model mostly learns to write documents. With the right mask and that limit, every row is cut inside its document, and no token carries loss. The rows are dropped, or the loss is 0 or NaN. Raise the limit, or shorten the documents and keep the answers whole.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** Rank 0 evaluates 900 tokens, with a mean loss of 1.0. Rank 1 evaluates 100 tokens, with a mean loss of 3.0. What is the validation loss? What would the mean of the two ranks' means be? Under FSDP, why can rank 1 not simply finish early?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_mean_of_means"}
r"""
### BEGIN SOLUTION
(900 + 300) / 1,000 = 1.2, and the mean of means gives 2.0. Under FSDP each forward pass all-gathers the weights, and rank 0 needs rank 1's shards for every one of its batches. If rank 1 goes on to the final all-reduce, the collectives no longer match. It must run fillers that count for nothing.
### END SOLUTION
"""

# %% [markdown]
r"""
**4.** A colleague makes four slightly reworded copies of each of 500 examples, shuffles the rows, and keeps 10% of them for validation. The validation loss falls for ten epochs. What can you conclude from that? What would you do?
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

- The model sees the text that the template makes, and not your file. Read that text and its loss mask before you train.
- A token carries loss if the model will have to write it. That includes the answer, the tool calls and the stop token.
- A wrong loss mask can still give a good loss curve. So let the model write some answers.
- Packing removes the padding. The position ids start again for each example, and no example may see or predict the next one.
- For a validation loss, add up the losses and the tokens over all the ranks, and divide at the end. Every rank must make the same number of forward passes.
- Remove duplicates before you split the data. Otherwise overfitting looks like learning.
- Keep the best checkpoint. Judge it by a task metric on a test set, and also measure what it has forgotten.

## Read more

- Hugging Face, [Chat templates](https://huggingface.co/docs/transformers/chat_templating), and TRL's [dataset formats](https://huggingface.co/docs/trl/dataset_formats).
- Ding et al., [Fewer Truncations Improve Language Modeling](https://arxiv.org/abs/2404.10830), 2024: best-fit packing.
- Ouyang et al., [Training language models to follow instructions with human feedback](https://arxiv.org/abs/2203.02155), 2022, section 3.5: the validation loss rose after one epoch, and people still preferred the later models.
- Lee et al., [Deduplicating Training Data Makes Language Models Better](https://arxiv.org/abs/2107.06499), 2021: how common duplicates and leakage are, and how to find them with MinHash.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 11_data_and_evaluation.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file.

Next: [Lab 12 · Speed and cost](12_speed_and_cost.ipynb), where you work out how long a run takes before you pay for it.
"""
