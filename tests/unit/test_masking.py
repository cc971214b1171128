"""What counts as a secret, and what does not."""

import shlex
import time

import pytest

from mpilaunch import masking
from mpilaunch.text import shortened

S = "hunter2xyz"


@pytest.mark.parametrize(
    "line",
    [
        f"env WANDB_API_KEY={S} python",
        f"env 'DB_PASS=two words {S}' python",
        f'env "DB_PASS=it\'s {S}" python',
        f"env MYSQL_PWD={S} PGPASSWORD={S} HF_TOKEN_READ={S} MODEL_API_KEY={S} GH_PAT={S} SSHPASS={S} true",
        f"mpirun -x HF_TOKEN={S} app",
        f"mpiexec -genv HF_TOKEN {S} -env DB_PASS '{S} {S}' -genv A_SECRET={S} app",
        f"mpirun --mca store_password {S} app",
        f"srun --export=ALL,HF_TOKEN={S},OTHER=1 app",
        f"docker run --env=HF_TOKEN={S} -e apiKey={S} image",
        f"train --api-key={S} --token {S} --hub_token '{S} {S}' -password {S} wandb.key={S}",
        f"mpilaunch --set env.set.DB_PASS={S} --set=env.default.DB_PASS={S} true",
        f"sh -c 'export HF_TOKEN={S}; DB_PASS=\"a {S}\" train --token {S}'",
        f"get postgres://me:{S}@db/x https://{S}@host redis://:{S}@host s3://me:a/{S}@host ftp://me:a@{S}@host",
        f"get 'https://host/x?a=1&token={S}&b=2' 'https://host?sig={S}' 'https://host?X-Amz-Signature={S}'",
        f"curl -u me:{S} -H 'Authorization: Bearer {S}' -H 'X-Api-Key: {S}' host",
        f'train --config \'{{"api_key": "{S}", "lr": 1}}\'',
        f"wandb login {S}",
        f"train --opts DB.PASSWORD {S * 3}",
        f"env DATASET_TOKEN={S * 3} train --model-token {S * 3} --wandb_api={S * 3} --opts WANDB.KEY {S * 3}",
        f"train hf_{S * 3} ghp_{S * 3} sk-proj-{S * 3} eyJ{S}.eyJ{S}.{S}",
    ],
)
def test_a_secret_is_hidden_in_a_text_and_in_a_command(line):
    words = shlex.split(line)
    for shown in (masking.masked(line), masking.masked(shlex.join(words)), masking.command_line(words)):
        assert S not in shown and shown.startswith(words[0])
        assert masking.masked(shown) == shown, "another node's output is masked twice"


@pytest.mark.parametrize(
    "line",
    [
        "env TOKENIZERS_PARALLELISM=false KEYBOARD=qwerty MONKEY=business BYPASS=cache true",
        "env PWD=/home/me _MPL_PWD=/home/me OLDPWD=/home true",
        "env SSH_AUTH_SOCK=/tmp/agent HF_TOKEN_PATH=/home/me/t HF_HUB_DISABLE_IMPLICIT_TOKEN=1 MAX_TOKEN_LEN=4096 true",
        "train --max-tokens 512 --tokenizer gpt2-large --eos-token END2END --text-key body --pad_token_id 50256",
        "train --use-auth-token data.json --password-file pw.txt --token --verbose --pass 2 --keep-tmp yes",
        "mpirun -x HF_TOKEN -genv HF_TOKEN $HF_TOKEN python -u train:main",
        "get https://host:8080/a@b ssh://git@host/repo tcp://10.0.0.1:29500 https://host/x?page=2",
        "git checkout e93a846e93a846e93a846e93a846e93a846e93a8 sk-learn-is-a-library-of-models",
    ],
)
def test_the_rest_stays(line):
    assert masking.masked(line) == line
    assert masking.masked_words(line.split()) == line.split()


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'layer1.weight'",
        "Missing key: encoder.0.bias; unexpected token: comma; bad password: permission denied",
        "sorted(names, key=str.lower)",
        "write KEY=VALUE, such as tmpdir.mode=private",
        "unknown key 'tmpdri2'; the token expired",
    ],
)
def test_prose_stays(text):
    assert masking.masked(text) == text


def test_a_variables_value_is_hidden_wherever_and_however_it_is_written():
    environ = {"DB_PASS": "it's a/b\\c", "A_TOKEN": "abcd", "USE_AUTH": "true", "DB": f"pg://me:{S}@db", "X": "plain"}
    text = f"""{"it's a/b" + chr(92) + "c"!r} it%27s%20a%2Fb%5Cc abcd abcde true plain {S}"""
    assert masking.masked(text, environ) == '"(hidden)" (hidden) (hidden) abcde true plain (hidden)'


def test_a_text_is_masked_before_it_is_shortened():
    assert "hunter" not in shortened(f"{'x' * 130} --token {S * 50} {'y' * 130}")


def test_a_line_for_pasting_names_the_variable(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", S)
    line = masking.command_line(["train", f"--api-key={S}", "--token", S, "--password", "other"])
    assert masking.masked(line) == """train --api-key="$MY_TOKEN" --token "$MY_TOKEN" --password '(hidden)'"""


@pytest.mark.parametrize("part", ["a", "-", "://", "://a:", "key=", "key='", "token: ", "--use-token ", "sk-", " "])
def test_no_text_takes_long(part):
    began = time.process_time()
    masking.masked_words([part * (200_000 // len(part))] * 2)
    assert time.process_time() - began < 3
