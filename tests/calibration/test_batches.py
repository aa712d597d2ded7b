from types import SimpleNamespace

import pytest
import torch
from torch import nn

from qcompile.calibration.batches import batches_of_text, unpadded_calls

IDS, MASK = torch.arange(8).view(2, 4), torch.tensor([[1, 1, 1, 0], [0, 0, 1, 1]])


class Model(nn.Module):
    def forward(self, input_ids, attention_mask=None, **others):
        input_ids.zero_()


def values(model, batch, name):
    return [call.arguments[name].tolist() for call in unpadded_calls(model, [batch])]


@pytest.mark.parametrize("batch", [(IDS, MASK), [IDS, MASK], {"input_ids": IDS, "attention_mask": MASK}])
def test_padded_batches_are_split_into_their_sequences(batch):
    assert values(Model(), batch, "input_ids") == [[[0, 1, 2]], [[6, 7]]]


def test_a_full_batch_stays_whole_and_the_model_cannot_change_it():
    (call,) = unpadded_calls(Model(), [(IDS, torch.ones_like(MASK))])
    call.make(Model())
    assert call.arguments["input_ids"].tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_decoder_has_padding_of_its_own():
    model = Model()
    model.config = SimpleNamespace(is_encoder_decoder=True)
    batch = {"input_ids": IDS, "attention_mask": MASK, "decoder_input_ids": IDS}
    own = torch.tensor([[1, 0, 0, 0], [1, 1, 1, 1]])
    for marks in ({"decoder_attention_mask": own}, {"labels": IDS.where(own.bool(), -100)}):
        assert values(model, batch | marks, "decoder_input_ids") == [[[0]], [[4, 5, 6, 7]]]
        assert values(model, batch | marks, "input_ids") == [[[0, 1, 2]], [[6, 7]]]


def test_what_cannot_be_split_is_named():
    with pytest.raises(ValueError, match="its 'patches' has no row for each sequence"):
        unpadded_calls(Model(), [{"input_ids": IDS, "attention_mask": MASK, "patches": torch.ones(5, 3)}])


def test_text_is_drawn_from_all_over_a_long_file_and_wholly_from_a_short_one():
    def tokenizer(text, max_length, **_):
        return {"input_ids": torch.tensor([list(text.encode()[:max_length])])}

    config = SimpleNamespace(max_position_embeddings=100)
    long = batches_of_text("a" * 9000 + "b" * 9000, tokenizer, config, tokens=400)
    assert [bytes(batch[0].tolist()) for batch in long] == [b"a" * 100] * 2 + [b"b" * 100] * 2
    assert [batch.shape[1] for batch in batches_of_text("a" * 250, tokenizer, config)] == [100, 100, 50]
