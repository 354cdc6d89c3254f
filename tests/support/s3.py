"""A real S3 endpoint on loopback, which can be told to fail."""

import logging
import threading

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

SECRET = "dummy/Secret+Key"


class S3Server:
    def __init__(self, address="127.0.0.1"):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.refusal = lambda request: None  # given a WSGI environment: a status and an S3 error code, or None
        self._app = DomainDispatcherApplication(create_backend_app)
        self._server = make_server(address, 0, self._answer, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{address}:{self._server.port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",  # so that failures reach shardgen
        }

    def close(self):
        self._server.shutdown()

    def _answer(self, request, respond):
        if (refusal := self.refusal(request)) is None:
            return self._app(request, respond)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        respond(refusal[0], [("Content-Type", "application/xml")])
        return [f"<Error><Code>{refusal[1]}</Code><Message>{refusal[1]}</Message></Error>".encode()]
