"""S3 over HTTPS, and the ways in which real stores and credentials differ from the plain case."""

import json
import os
import tempfile

import boto3
import pytest

from k3train.launch.validate import check_run
from k3train.storage import locate, s3_client
from k3train.storage import s3 as s3_module
from tests.support.gateway import gateway_to, use_credentials_file, write_credentials
from tests.support.training import quick

pytestmark = pytest.mark.xdist_group("s3")


@pytest.fixture
def gateway(s3, s3_server, monkeypatch):
    with gateway_to(s3_server) as gateway:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gateway.url)
        yield gateway
    s3_client.forget_clients()


def test_a_store_that_refuses_trailers_and_deleting_many_is_written_and_emptied(s3, gateway, tmp_path):
    with pytest.raises(Exception, match="SignatureDoesNotMatch"):  # It does refuse boto3's defaults.
        boto3.client("s3").put_object(Bucket="tests", Key="refused", Body=b"1")
    gateway.refuse = lambda request: request.path.endswith("?delete") and (400, "MissingContentMD5")
    folder = locate(s3)
    (tmp_path / "file").write_bytes(b"copied")
    (folder / "a").write_bytes(b"written")
    (folder / "b").copy_from(str(tmp_path / "file"), lambda: None)
    with (folder / "c").create() as stream:
        stream.write(b"streamed")
    assert [(folder / name).read_bytes() for name in "abc"] == [b"written", b"copied", b"streamed"]
    folder.remove_tree()
    assert list(folder.walk()) == []


def test_aws_itself_keeps_its_checksums(monkeypatch):
    """A bucket with Object Lock refuses a write without one. No request is made."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert s3_client._client.__wrapped__(0, True).meta.config.request_checksum_calculation == "when_supported"


def test_credentials_are_read_again_when_they_appear_and_when_they_expire(s3, gateway, tmp_path, monkeypatch):
    use_credentials_file(tmp_path / "credentials", monkeypatch)
    file = locate(s3) / "file"
    with pytest.raises(PermissionError, match="credentials"):
        file.write_bytes(b"1")
    (tmp_path / "source").write_bytes(b"2")
    uses = [
        lambda: file.write_bytes(b"1"),
        file.is_file,
        lambda: file.copy_from(str(tmp_path / "source"), lambda: None),
        lambda: file.read_range(0, 1),
        locate(s3).names,
    ]
    for number, use in enumerate(uses):
        key = write_credentials(tmp_path / "credentials", 2 * number)
        first = use()
        gateway.expired_keys.add(key)
        key = write_credentials(tmp_path / "credentials", 2 * number + 1)
        assert use() == first  # With no error between.
        gateway.expired_keys.add(key)
        with pytest.raises(PermissionError):
            use()


@pytest.mark.parametrize("fault", ["none", "expired", "read-only", "no deletes", "no writes"])
def test_credentials_that_cannot_write_are_refused_before_the_start(
    fault, s3, gateway, text_data, tmp_path, monkeypatch
):
    config = quick(tmp_path / "run", text_data, f"checkpoint.remote={s3}")
    check_run(config)
    assert list(locate(s3).walk()) == []
    s3_client.forget_clients()
    if fault == "none":
        use_credentials_file(tmp_path / "no-file", monkeypatch)
    elif fault == "expired":
        gateway.expired_keys.add("test")
    elif fault == "read-only":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "reader")
    elif fault == "no writes":
        gateway.refuse = lambda request: request.command == "PUT" and (400, "InvalidRequest")
    else:
        gateway.refuse = lambda request: request.command == "DELETE" and (403, "AccessDenied")
    with pytest.raises(ValueError, match=r"checkpoint.remote=.* cannot be used.*credentials"):
        check_run(config)
    assert not (tmp_path / "run").exists()


def test_a_helper_that_gives_expired_credentials_is_an_error_of_permission(s3, tmp_path, monkeypatch):
    use_credentials_file(tmp_path / "none", monkeypatch)
    given = {"Version": 1, "AccessKeyId": "test", "SecretAccessKey": "x", "Expiration": "2020-01-01T00:00:00Z"}
    (tmp_path / "given").write_text(json.dumps(given))
    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path}/given\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with pytest.raises(PermissionError, match="expired"):
        locate(s3).names()


def test_a_shard_outlasts_six_requests_to_slow_down(s3, gateway, tmp_path, monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    monkeypatch.setattr("botocore.retries.bucket.TokenBucket.acquire", lambda *_, **__: True)
    (tmp_path / "file").write_bytes(b"shard")
    file = locate(s3) / "file"
    for use in (lambda: file.copy_from(str(tmp_path / "file"), lambda: None), lambda: file.read_range(0, 5)):
        refusals = iter([(503, "SlowDown")] * 6)
        gateway.refuse = lambda _, refusals=refusals: next(refusals, None)
        use()
        assert next(refusals, None) is None


def test_a_stream_needs_no_disk_and_one_that_fails_leaves_nothing(s3, monkeypatch):
    monkeypatch.setattr(s3_module, "_PART_BYTES", 5 << 20)
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    file = locate(s3) / "file"
    block = os.urandom(1 << 20)
    with pytest.raises(ZeroDivisionError), file.create() as stream:
        stream.write(block * 11)
        raise ZeroDivisionError
    bucket, _, key = file.path.removeprefix("s3://").partition("/")
    assert not file.is_file() and not boto3.client("s3").list_multipart_uploads(Bucket=bucket, Prefix=key).get(
        "Uploads"
    )
    with file.create() as stream:
        assert sum(stream.write(memoryview(block)) for _ in range(11)) == 11 << 20
    assert file.read_bytes() == block * 11
    with pytest.raises(OSError, match="InvalidBucketName"), locate("s3://No_Such/file").create() as stream:
        for _ in range(100):
            stream.write(block)


def test_a_listing_goes_on_beyond_a_page(s3):
    for name in ("a/1", "a/2", "b", "c/1", "d"):
        (locate(s3) / name).write_bytes(b"1")
    assert [name for name, _ in locate(s3)._list(MaxKeys=2)] == ["a/1", "a/2", "b", "c/1", "d"]
