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
    NAME = "faults"
    root = f"s3://{NAME}"

    def __init__(self):
        self._client, self._contents = boto3.client("s3"), {}  # by ETag
        self._client.create_bucket(Bucket=self.NAME)

    @classmethod
    @contextmanager
    def served(cls):
        """By moto, in a process of its own."""
        ours, theirs = multiprocessing.Pipe()
        server = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs,))
        server.start()
        try:
            os.environ.update(ours.recv())
            yield cls()
        finally:
            server.kill()

    def files(self):
        for each in (objects := self._objects()):
            if each["ETag"] not in self._contents:
                self._contents[each["ETag"]] = self._client.get_object(Bucket=self.NAME, Key=each["Key"])["Body"].read()
        return {each["Key"]: self._contents[each["ETag"]] for each in objects}

    def clear(self):
        if keys := [{"Key": each["Key"]} for each in self._objects()]:
            self._client.delete_objects(Bucket=self.NAME, Delete={"Objects": keys})

    def _objects(self):
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self.NAME)
        return [each for page in pages for each in page.get("Contents", [])]


def _serve(connection):
    connection.send(S3Server().environment)
    signal.pause()
