import time

from stallwatch_server.alerts import dispatcher, editor
from stallwatch_server.settings import Route
from stallwatch_server.store.records import undelivered
from support.slack import Receiver, SlackApi, SlackReceiver


class Post:
    """A dispatcher and its receivers, on a clock that the test turns."""

    def __init__(self, store, cleanup):
        self.store, self._cleanup = store, cleanup
        self.now, self.routes = float(int(time.time())), []
        self.restart()

    def dispatcher_on(self, store):
        return dispatcher.Dispatcher(
            store.database, store.writer, self.routes, "http://sw", lambda: self.now
        )

    def slack(self, name="slack", **filters):
        receiver = self._cleanup(SlackReceiver(lambda: self.now))
        self.routes.append(Route(name=name, slack=receiver.url, **filters))
        return receiver

    def bot(self, name="bot"):
        api = self._cleanup(SlackApi(lambda: self.now))
        bot = {"slack_bot_token": api.TOKEN, "channel": api.CHANNEL, "slack_api_url": api.url}
        self.routes.append(Route(name=name, **bot))
        self.restart()
        return api

    def restart(self):
        store = self.store
        self.dispatcher = self.dispatcher_on(store)
        self.editor = editor.Editor(
            store.database, store.writer, self.routes, "http://sw", lambda: self.now
        )

    def webhook(self, name="hook", **filters):
        receiver = self._cleanup(Receiver())
        self.routes.append(Route(name=name, webhook=receiver.url, secret="key", **filters))
        return receiver

    def tell(self, event="opened", run_id="run", **fields):
        return self.store.save(run_id, event, self.now, **fields)

    def wait(self, *pauses_s):
        for pause_s in pauses_s:
            self.now += pause_s
            self.dispatcher.route_new()
            for route in self.routes:
                self.dispatcher.deliver(route)
            self.editor.edit_one()

    def failures(self, projects=None):
        return [
            (f.destination, f.error)
            for f in self.store.read(undelivered.failures, projects, self.now)
        ]
