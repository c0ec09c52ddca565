import openai
import pytest


def test_a_model_is_found_by_any_name_that_a_request_may_send(serve, worker):
    client = serve(worker, model_name="org/policy")
    [listed] = client.openai.models.list()
    assert (listed.id, listed.max_model_len) == ("org/policy", worker.description.model.context_length)
    assert client.openai.models.retrieve("org/policy") == client.openai.models.retrieve("default") == listed
    for path in ("org/policy", "org%2Fpolicy"):
        assert client.http.get(f"/v1/models/{path}").json() == listed.to_dict()


def test_among_several_models_a_name_must_be_known_except_in_a_session(client, canned):
    client.add_worker(canned().url, model="judge")
    assert client.openai.models.retrieve("judge").id == "judge"
    with pytest.raises(openai.NotFoundError, match="no model 'gpt-5'"):
        client.openai.models.retrieve("gpt-5")
    header = {"X-Session-ID": client.create_session(model="judge").id}
    assert client.openai.models.retrieve("gpt-5", extra_headers=header).id == "judge"
