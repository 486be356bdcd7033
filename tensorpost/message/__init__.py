"""Messages: `encode` and `decode`, with their forms for frames, streams and asyncio."""
