from unittest import mock

import pytest
import tensorflow as tf
from tensorflow.python.eager import context
from tf_support import hvd


def check_use_device():
    """TensorFlow's own rules apply to pretended devices, so long as it never starts them."""
    hvd.use_device()
    assert [each.device_type for each in tf.config.get_visible_devices()] == ["CPU"]

    for kind in ("GPU", "XPU"):
        devices = [tf.config.PhysicalDevice(f"/physical_device:{kind}:{n}", kind) for n in range(4)]
        state = context.Context()
        state._physical_devices, state._visible_device_list = devices, list(devices)
        state._pluggable_devices = devices if kind == "XPU" else []
        state._memory_growth_map = dict.fromkeys(devices)
        with (
            mock.patch.object(context, "_context", state),
            mock.patch("roundel.tensorflow._device.device", return_value=2) as index,
        ):
            hvd.use_device()
            assert tf.config.get_visible_devices() == [devices[2]]
            assert tf.config.experimental.get_memory_growth(devices[2])

            limit = tf.config.LogicalDeviceConfiguration(memory_limit=100)
            state._virtual_device_map[devices[1]] = [limit]
            index.return_value = 1
            hvd.use_device()
            assert tf.config.get_visible_devices() == [devices[1]]

            with mock.patch.object(state, "_context_handle", "started"):
                hvd.use_device()
                index.return_value = 0
                with pytest.raises(RuntimeError, match=r"too late.* right after init"):
                    hvd.use_device()
