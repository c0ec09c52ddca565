import pickle
import re
from pathlib import Path

from rolltap._wire import errors


def test_the_table_says_what_the_contract_says():
    contract = (Path(__file__).parents[2] / "protos/rolltap/v1/errors.proto").read_text()
    documented = re.findall(r"// ([A-Z_]+)\. .*\n(?:\s*//.*\n)*\s*ERROR_REASON_(\w+) =", contract)
    assert {reason: code for code, reason in documented} == {name: code.name for name, code in errors.CODES.items()}


def test_an_error_survives_pickling():
    failure = errors.error("OVERLOADED", "full", field="n", retry_after=2, worker="w")
    back = pickle.loads(pickle.dumps(failure))
    assert (type(back), str(back), vars(back)) == (errors.UnavailableError, "full", vars(failure))
