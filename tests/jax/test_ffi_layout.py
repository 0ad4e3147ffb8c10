"""The XLA bridge declares XLA's types itself. The compiler compares them with the real ones."""

import pytest
from c_headers import check_conditions, pairs, same_fields

pytestmark = pytest.mark.newest

STRUCTS = [
    ("Extension", "XlaExtension", "struct_size type next"),
    ("Version", "XLA_FFI_Api_Version", "struct_size extension_start major_version minor_version"),
    ("Metadata", "XLA_FFI_Metadata", "api_version traits"),
    ("MetadataExtension", "XLA_FFI_Metadata_Extension", "extension_base metadata"),
    ("Buffer", "XLA_FFI_Buffer", "dtype data rank dims"),
    ("ByteSpan", "XLA_FFI_ByteSpan", "ptr len"),
    ("Scalar", "XLA_FFI_Scalar", "dtype value"),
    ("Array", "XLA_FFI_Array", "dtype size data"),
    ("Buffers", "XLA_FFI_Args", "size items=args"),
    ("Buffers", "XLA_FFI_Rets", "size items=rets"),
    ("Attrs", "XLA_FFI_Attrs", "size types names attrs"),
    ("CallFrame", "XLA_FFI_CallFrame", "extension_start api ctx stage args rets attrs"),
    ("CreateErrorArgs", "XLA_FFI_Error_Create_Args", "message errc"),
    ("ReadErrorArgs", "XlaReadErrorArgs", "error message"),
    ("DestroyErrorArgs", "XLA_FFI_Error_Destroy_Args", "error"),
    ("GetStreamArgs", "XLA_FFI_Stream_Get_Args", "ctx stream"),
    ("RegisterArgs", "XLA_FFI_Handler_Register_Args", "name platform execute=bundle.execute"),
    (
        "Api",
        "XLA_FFI_Api",
        "api_version create_error=XLA_FFI_Error_Create read_error=XLA_READ_ERROR "
        "destroy_error=XLA_FFI_Error_Destroy register_handler=XLA_FFI_Handler_Register "
        "get_stream=XLA_FFI_Stream_Get",
    ),
]
ENUMS = [
    ("AttrType", "AttrType", "Array Scalar String"),
    (
        "Code",
        "Error_Code",
        "Unknown InvalidArgument=INVALID_ARGUMENT FailedPrecondition=FAILED_PRECONDITION Aborted "
        "Unimplemented Internal",
    ),
    ("DataType", "DataType", "Pred S8 S16 S32 S64 U8 U16 U32 U64 F16 F32 F64 C64 Bf16 Token C128"),
]
PRELUDE = """
#include "bridges/xla_ffi.h"
#include "xla/ffi/api/c_api.h"
using namespace roundel::ffi;
using XlaExtension = decltype(XLA_FFI_Metadata_Extension::extension_base);
#if XLA_FFI_API_MINOR < 4
using XlaReadErrorArgs = XLA_FFI_Error_GetMessage_Args;
#define XLA_READ_ERROR XLA_FFI_Error_GetMessage
#else
using XlaReadErrorArgs = XLA_FFI_Error_GetDetails_Args;
#define XLA_READ_ERROR XLA_FFI_Error_GetDetails
#endif
"""
RULES = [
    "XLA_FFI_API_MAJOR == 0",
    "XLA_FFI_API_MINOR >= kOldestMinorVersion && XLA_FFI_API_MINOR <= kNewestMinorVersion",
    "kMetadataExtension == XLA_FFI_Extension_Metadata",
    "kExecuteStage == XLA_FFI_ExecutionStage_EXECUTE",
    "sizeof(CreateErrorArgs) >= sizeof(XLA_FFI_Error_Create_Args)",
    "sizeof(ReadErrorArgs) >= sizeof(XlaReadErrorArgs)",
    "sizeof(DestroyErrorArgs) >= sizeof(XLA_FFI_Error_Destroy_Args)",
    "sizeof(GetStreamArgs) >= sizeof(XLA_FFI_Stream_Get_Args)",
    "sizeof(RegisterArgs) >= sizeof(XLA_FFI_Handler_Register_Args)",
]


def conditions():
    yield from RULES
    yield from same_fields(STRUCTS)
    for ours, theirs, values in ENUMS:
        for mine, other in pairs(values):
            yield f"int({ours}::k{mine}) == XLA_FFI_{theirs}_{other.upper()}"


@pytest.mark.parametrize("package", ["jaxlib", "tensorflow"])
def test_declarations_match_the_installed_header(package):
    check_conditions(package, PRELUDE, conditions())
