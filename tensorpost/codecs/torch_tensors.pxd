from tensorpost.codecs.torch_parts cimport is_dense
