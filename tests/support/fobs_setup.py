def register_nvflare_decomposers(*more):
    """Start FOBS afresh, as an NVFlare job with PyTorch would have it."""
    from nvflare.apis.shareable import Shareable
    from nvflare.apis.utils.decomposers.flare_decomposers import DXODecomposer
    from nvflare.app_common.decomposers import numpy_decomposers as numpy
    from nvflare.app_opt.pt.decomposers import TensorDecomposer
    from nvflare.fuel.utils import fobs
    from nvflare.fuel.utils.fobs.decomposer import DictDecomposer

    fobs.reset()
    kinds = ("Float32Scalar", "Float64Scalar", "Int32Scalar", "Int64Scalar", "NumpyArray")
    theirs = [getattr(numpy, f"{kind}Decomposer") for kind in kinds]
    for decomposer in (*theirs, TensorDecomposer, DXODecomposer, DictDecomposer(Shareable), *more):
        fobs.register(decomposer)
    return fobs
