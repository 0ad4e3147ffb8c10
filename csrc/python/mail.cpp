#include "python/mail.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include "python/calls.h"

namespace nb = nanobind;

namespace roundel {
namespace {

template <class Content>
struct Envelope {
  std::shared_ptr<Content> mail;
  std::shared_ptr<Doorbell> doorbell;
};

auto array_of(const Block& block) {
  nb::capsule owner(new Block(block),
                    [](void* copy) noexcept { delete static_cast<Block*>(copy); });
  return nb::ndarray<nb::numpy, uint8_t>(block.memory.get(), {block.bytes}, owner).cast();
}

nb::list describe(const std::vector<Buffer>& buffers) {
  nb::list described;
  for (const Buffer& buffer : buffers) {
    described.append(nb::make_tuple(name_of(buffer.dtype), list_of(buffer.shape),
                                    reinterpret_cast<uintptr_t>(buffer.data)));
  }
  return described;
}

// Defines a class with what all mail has, and returns what adds a property to it.
template <class Content>
auto define(nb::module_& module, const char* name) {
  using Self = const Envelope<Content>&;
  nb::class_<Envelope<Content>> type(module, name);
  type.def("finish", [](Self self) {
    self.mail->finished = true;
    self.doorbell->ring();
  });
  auto add = [=](const char* property, auto get) mutable {
    type.def_prop_ro(property, [=](Self self) { return get(*self.mail); });
  };
  add("kind", [](const Mail& mail) { return mail.kind; });
  add("ranks", [](const Mail& mail) { return *mail.ranks; });
  add("root", [](const Mail& mail) { return mail.root; });
  return add;
}

}  // namespace

void define_mail(nb::module_& module) {
  auto parcel = define<Parcel>(module, "Parcel");
  parcel("dtype", [](const Parcel& self) { return name_of(self.dtype); });
  parcel("data", [](const Parcel& self) { return array_of(self.data); });
  parcel("counts", [](const Parcel& self) { return self.counts; });
  parcel("received", [](const Parcel& self) { return array_of(self.received); });
  parcel("received_counts", [](const Parcel& self) { return self.received_counts; });

  auto batch = define<DeviceBatch>(module, "DeviceBatch");
  batch("route", [](const DeviceBatch& self) { return self.route; });
  batch("op", [](const DeviceBatch& self) { return static_cast<int>(self.op); });
  batch("prescale", [](const DeviceBatch& self) { return self.prescale; });
  batch("postscale", [](const DeviceBatch& self) { return self.postscale; });
  batch("tokens", [](const DeviceBatch& self) { return self.tokens; });
  batch("inputs", [](const DeviceBatch& self) { return describe(self.inputs); });
  batch("outputs", [](const DeviceBatch& self) { return describe(self.outputs); });
  batch("rows", [](const DeviceBatch& self) { return self.rows; });
}

nb::object mail_for_python(std::shared_ptr<Mail> mail, std::shared_ptr<Doorbell> doorbell) {
  if (auto parcel = std::dynamic_pointer_cast<Parcel>(mail)) {
    return nb::cast(Envelope<Parcel>{parcel, std::move(doorbell)});
  }
  if (auto batch = std::dynamic_pointer_cast<DeviceBatch>(mail)) {
    return nb::cast(Envelope<DeviceBatch>{batch, std::move(doorbell)});
  }
  return nb::none();
}

}  // namespace roundel
