// Drives a node with the `e2b` package from npm.
import assert from "node:assert/strict";
import { Sandbox, Template, Volume } from "e2b";

const patient = { timeoutMs: 600_000, requestTimeoutMs: 180_000 };
const template = Template()
  .fromTemplate("base")
  .setEnvs({ BUILT: "js" })
  .runCmd("echo $BUILT >/var/tmp/built")
  .copy("drive.mjs", "/opt/");
await Template.build(template, "from-js", { cpuCount: 1, memoryMB: 256 });

const volume = await Volume.create("from-js");
await volume.writeFile("/note", "volume");
const sandbox = await Sandbox.create("from-js", {
  ...patient,
  metadata: { from: "j s" },
  volumeMounts: { "/data": volume },
});
const run = async (target, command) => (await target.commands.run(command, patient)).stdout.trim();
await sandbox.files.write("note", "ż");
assert.equal(await run(sandbox, "echo $(cat /var/tmp/built) $(ls /opt) $(cat note /data/note)"), "js drive.mjs żvolume");
await assert.rejects(run(sandbox, "exit 3"), { exitCode: 3 });

let screen = "";
const onData = (bytes) => void (screen += Buffer.from(bytes));
const terminal = await sandbox.pty.create({ cols: 91, rows: 20, onData, ...patient });
await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
await terminal.wait();
assert.match(screen, /20 91/);

const repeated = { ...patient, idempotencyKey: "from-js" };
const [first, second] = [await Sandbox.create(repeated), await Sandbox.create(repeated)];
assert.equal(first.sandboxId, second.sandboxId);
await first.kill();

await sandbox.updateNetwork({ allowInternetAccess: false });
await assert.rejects(run(sandbox, "curl -sS http://203.0.113.1/"), { exitCode: 7 });
await sandbox.pause();
const listed = await Sandbox.list({ query: { metadata: { from: "j s" } } }).nextItems();
assert.deepEqual(listed.map((entry) => entry.state), ["paused"]);
const resumed = await Sandbox.connect(sandbox.sandboxId, patient);
assert.equal(await resumed.files.read("note"), "ż");
await resumed.kill();
assert.equal(await resumed.isRunning(), false);
await Volume.destroy(volume.volumeId);
