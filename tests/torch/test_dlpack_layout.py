"""The engine declares DLPack's types itself. The compiler compares them with PyTorch's."""

import pytest
from c_headers import check_conditions, same_fields

pytestmark = pytest.mark.newest

STRUCTS = [
    ("Version", "DLPackVersion", "major minor"),
    ("DataType", "DLDataType", "code bits lanes"),
    (
        "Tensor",
        "DLTensor",
        "data device_type=device.device_type device_id=device.device_id ndim dtype shape strides "
        "byte_offset",
    ),
    (
        "ManagedTensor",
        "DLManagedTensorVersioned",
        "version context=manager_ctx deleter flags tensor=dl_tensor",
    ),
    (
        "Api",
        "DLPackExchangeAPI",
        "version=header.version older=header.prev_api adopt=managed_tensor_to_py_object_no_sync "
        "describe=dltensor_from_py_object_no_sync",
    ),
]
PRELUDE = """
#include "python/dlpack.h"
#include "ATen/dlpack.h"
using namespace roundel::dlpack;
"""
RULES = [
    "kMajorVersion == DLPACK_MAJOR_VERSION",
    "kCpu == kDLCPU",
    *(f"int(k{code}) == kDL{code}" for code in ("Int", "Float", "Bfloat", "Bool")),
]


def test_declarations_match_the_installed_header():
    check_conditions("torch", PRELUDE, [*RULES, *same_fields(STRUCTS)])
