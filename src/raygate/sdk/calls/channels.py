"""The calls for channels, which are the places that notices are sent to."""

from collections.abc import AsyncIterator

from raygate.domain.notices.views import ChannelInfo, ChannelKind, DeliveryInfo
from raygate.sdk.http.blocking import call, stream
from raygate.sdk.http.transport import Transport, route


class ChannelCalls:
    _transport: Transport

    @call
    async def channels(self) -> list[ChannelInfo]:
        """Return the project's notice channels."""
        return await self._transport.ask(list[ChannelInfo], "GET", route("channels"))

    @call
    async def set_channel(self, name: str, url: str, *, kind: ChannelKind | str | None = None) -> ChannelInfo:
        """Add or change a notice channel. For a webhook, the result has the `signing_secret`. For admins."""
        return await self._transport.ask(ChannelInfo, "PUT", route("channels", name), json={"url": url, "kind": kind})

    @call
    async def test_channel(self, name: str) -> DeliveryInfo:
        """Send a test notice to a channel. The result's `state` says whether it arrived. For admins."""
        return await self._transport.ask(DeliveryInfo, "POST", route("channels", name, "test"), harmless=True)

    @call
    async def delete_channel(self, name: str) -> None:
        """Remove a notice channel. For admins."""
        await self._transport.send("DELETE", route("channels", name))

    @stream
    async def deliveries(self, channel: str, *, limit: int | None = None) -> AsyncIterator[DeliveryInfo]:
        """Yield a channel's notices, newest first, each with the outcome of its delivery."""
        async for delivery in self._transport.pages(DeliveryInfo, route("channels", channel, "deliveries"), limit):
            yield delivery
