from tensorpost.wire.nodes cimport ArrayNode
