// The engine's mail, for the carrier in Python.
#pragma once

#include <nanobind/nanobind.h>

#include "hosts/mailbox.h"
#include "shm/doorbell.h"

namespace roundel {

void define_mail(nanobind::module_& module);

// A Parcel or a DeviceBatch, whose `finish` rings the doorbell. None for no mail.
nanobind::object mail_for_python(std::shared_ptr<Mail> mail, std::shared_ptr<Doorbell> doorbell);

}  // namespace roundel
