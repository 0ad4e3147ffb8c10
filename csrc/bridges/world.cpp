#include "bridges/world.h"

#include "engine/engine.h"

namespace roundel::world {
namespace {

struct Current {
  std::shared_ptr<Engine> engine;
  Place place;
};

// Never destroyed: a framework's threads may still ask while the process exits.
std::shared_ptr<const Current>& shared = *new std::shared_ptr<const Current>;

std::shared_ptr<const Current> current() { return std::atomic_load(&shared); }

}  // namespace

void set_engine(std::shared_ptr<Engine> engine, Place place) {
  std::atomic_store(&shared,
                    engine ? std::make_shared<const Current>(Current{engine, place}) : nullptr);
}

Status not_initialized() {
  return {Failure::kPrecondition, "Horovod has not been initialized: call hvd.init() first."};
}

std::optional<Place> place() {
  auto world = current();
  return world ? std::optional(world->place) : std::nullopt;
}

std::optional<std::vector<int>> process_set(int id) {
  auto world = current();
  Members members = world ? world->engine->members(id) : nullptr;
  return members ? std::optional(*members) : std::nullopt;
}

void submit(const std::shared_ptr<Operation>& operation) {
  auto world = current();
  world ? void(world->engine->submit(operation)) : operation->refuse(not_initialized());
}

void run(const std::shared_ptr<Operation>& operation) {
  auto world = current();
  world ? world->engine->run(operation) : operation->refuse(not_initialized());
}

bool count_step(const std::string& watch, int process_set) {
  auto world = current();
  return world && world->engine->count_step(watch, process_set);
}

}  // namespace roundel::world
