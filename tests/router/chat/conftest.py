import pytest

from tests.support.models import spell
from tests.support.templates import marked_tokenizer


@pytest.fixture
def serve(canned, connect, tmp_path):
    """Returns a client, whose model samples `client.says` through the first token that it was told to stop at."""

    def start(source, **settings):
        tokenizer = marked_tokenizer(source)
        tokenizer.save_pretrained(tmp_path / "model")
        worker = canned(str(tmp_path / "model"), vocab_size=len(tokenizer), eos=[tokenizer.eos_token_id])

        def script(submission, _):
            ids = spell(tokenizer, client.says)
            stops = [place for place, token in enumerate(ids, 1) if token in submission.sampling.stop_token_ids]
            return ids[: min(stops, default=None)]

        worker.script = script
        client = connect(worker, **settings)
        client.tokenizer = tokenizer
        return client

    return start
