"""Where a story's output and exports lie. Neither leaves a thread in this process, which forks."""

import multiprocessing
import os
import shutil
import signal
from contextlib import contextmanager

import boto3

from tests.support.s3 import S3Server


class Folder:
    def __init__(self, path):
        self._path, self.root = path, str(path)

    def files(self):
        paths = (path for path in self._path.rglob("*") if path.is_file())
        return {path.relative_to(self._path).as_posix(): path.read_bytes() for path in paths}

    def clear(self):
        shutil.rmtree(self._path, ignore_errors=True)
        self._path.mkdir(parents=True)


class Bucket:
    def __init__(self, name):
        self._name, self.root = name, f"s3://{name}"
        self._client, self._contents = boto3.client("s3"), {}  # by ETag
        self._client.create_bucket(Bucket=name)

    def files(self):
        for each in (objects := self._objects()):
            if each["ETag"] not in self._contents:
                self._contents[each["ETag"]] = self._client.get_object(Bucket=self._name, Key=each["Key"])[
                    "Body"
                ].read()
        return {each["Key"]: self._contents[each["ETag"]] for each in objects}

    def clear(self):
        if keys := [{"Key": each["Key"]} for each in self._objects()]:
            self._client.delete_objects(Bucket=self._name, Delete={"Objects": keys})

    def _objects(self):
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._name)
        return [each for page in pages for each in page.get("Contents", [])]


@contextmanager
def serving_s3():
    """By moto, in a process of its own."""
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs,))
    server.start()
    try:
        os.environ.update(ours.recv())
        yield
    finally:
        server.kill()


def _serve(connection):
    connection.send(S3Server().environment)
    signal.pause()
