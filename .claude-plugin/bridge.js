// Written by agentdoc_hooks.py. It only forwards and draws; the Python file decides.
const LAUNCHER = ".claude-plugin/agentdoc_hooks.sh";
const WINDOWS_PYTHON = "python";
const ENTRY_MARKS = ["agentdoc_hooks.sh", "import agentdoc_hooks;", "\"__name__\":\"agentdoc_hooks\""];
const WATCHED = /^(?!(?:Agent|AskUserQuestion|BashOutput|CronCreate|CronDelete|CronList|EnterPlanMode|ExitPlanMode|Glob|Grep|KillShell|LS|LSP|ListMcpResourcesTool|NotebookRead|Read|ReadMcpResourceTool|ScheduleWakeup|SendMessage|StructuredOutput|Task|TaskCreate|TaskGet|TaskList|TaskOutput|TaskStop|TaskUpdate|TodoRead|TodoWrite|ToolSearch|WebFetch|WebSearch)$).+/;
const APPLY_DIFF = "mcp__agentdoc__apply_diff";
const EVENT_MS = 10000;
const COMMAND_MS = 600000;
const HUNG_MS = 7000; // The client gives a hook 10 seconds.
const TICK_MS = 500;
const AT_ONCE_MS = 100;
const LULL_MS = 25; // By then the client has sent its next request, and has time to spare.
const QUICK_STEP_MS = 1000; // After a longer one a wait is not felt, and news may have come meanwhile.
const COMMAND_FAILED = { text: "agentdoc: its Python or its file is missing; run `install` again.", status: 3 };

const client = { isInteractive: false, isBusy: false, hearsEvents: false, hearsApprovals: false, startedAt: 0 };
let config = {};

// -- Asking Python --

const worker = { isWanted: false, isUp: false, hasAnswered: false, queue: [], token: undefined, nudge() {} };

// Windows may have no `sh`, so there Python runs the launcher.
function launch($) {
  const top = $.plugin.root.replace(/[/\\]skills[/\\]agentdoc[/\\]?$/, "");
  const starter = /^\w:/.test(top) ? [WINDOWS_PYTHON, "-I", "-S", "-X", "utf8"] : ["/bin/sh"];
  return [...starter, `${top}/${LAUNCHER}`];
}

async function askOnce($, message, timeoutMs = EVENT_MS) {
  try {
    const hookEnv = await (async () => $.process.hookEnv())().catch(() => ({})); // An older client has none.
    const env = { ...hookEnv, AGENTDOC_SERVED: "", AGENTDOC_NO_WORKER: "1" };
    const options = { stdin: JSON.stringify(message) + "\n", timeoutMs, env };
    const { stdout } = await $.process.run(launch($), options);
    return JSON.parse(stdout) ?? {};
  } catch {
    return {};
  }
}

// It gives null if there is no worker, or if that dies before it has answered. The order is kept, even if one can wait.
function askWorker(message, canWait = false) {
  noteWaiting(); // No event may find a call running that has not started.
  return new Promise((resolve) => {
    if (!worker.isUp) return resolve(null);
    worker.queue.push({ line: JSON.stringify(message) + "\n", resolve, since: Date.now() });
    if (canWait) setTimeout(() => worker.nudge(), LULL_MS);
    else worker.nudge();
  });
}

async function ask($, message) {
  return (await askWorker(message)) ?? (await askOnce($, message));
}

async function where($) {
  return { session_id: await $.session.id(), cwd: await $.session.cwd() };
}

async function request($, name, fields) {
  return { agentdoc_request: name, ...(await where($)), ...fields };
}

// After Esc the calls of the interrupted hook fail, so all traffic with the worker goes through this one loop.
async function keepWorker($) {
  for (;;) {
    while (!worker.isWanted) await new Promise((resolve) => (worker.nudge = resolve));
    worker.isUp = true;
    await serveQueue($).catch(() => {});
    worker.isWanted = false;
    await dropWorker($);
  }
}

async function serveQueue($) {
  const env = { ...(await $.process.hookEnv()), AGENTDOC_WORKER: client.isInteractive ? "draws" : "headless" };
  const { token } = await $.process.open({ argv: launch($), env });
  worker.token = token;
  for (;;) {
    while (!worker.queue.length) await new Promise((resolve) => (worker.nudge = resolve));
    const [reply] = await Promise.all([readReply($, token), sendLine($, token, worker.queue[0].line)]);
    worker.queue.shift().resolve(reply);
    worker.hasAnswered = true;
  }
}

async function sendLine($, token, line) {
  for (const text of line.match(/[^]{1,1000000}/gu)) await $.process.send({ token, text });
}

async function readReply($, token) {
  let line = "";
  while (!line.endsWith("\n")) {
    const piece = await $.process.read({ token });
    if (piece.text === undefined) throw new Error("the worker has ended");
    if (piece.stream === "stdout") line += piece.text;
  }
  return JSON.parse(line);
}

async function dropWorker($) {
  const { token } = worker;
  worker.isUp = false;
  worker.token = undefined;
  if (token !== undefined) {
    await $.process.signal({ token, signal: "SIGKILL" }).catch(() => {});
    await $.process.close({ token }).catch(() => {});
  }
  for (const job of worker.queue.splice(0)) job.resolve(null);
}

// -- The session's events --

const agents = new Map(); // For each agent, the fields that its latest event shared with all others.
const callers = new Map(); // For each call of a subagent's, that agent.
const awaited = new Map(); // The calls that may write and have yet to start.
const unfinished = new Set(); // The main agent's calls since its last step.
const quietCalls = new Map(); // The calls whose success will be no news for the model.
const lateReplies = new Map(); // For each agent, the replies that were not waited for and that it has yet to hear.
let served = null; // The session for which the launcher stands down.
let hidesEntries = false;
let mayFormat = true; // Somebody else's hook follows a call, and may change its files.

async function standDown($, session) {
  if (served !== session) await $.env.set("AGENTDOC_SERVED", session);
  served = session;
}

function keepLatest(table, key, value) {
  table.delete(key);
  table.set(key, value);
  if (table.size > 200) table.delete([...table.keys()].find((old) => old !== undefined));
}

function noteAgent(e) {
  const { session_id, transcript_path, cwd, agent_id, agent_type } = e;
  const prompt_id = agent_id && e.prompt_id; // The main agent may have gone on to a prompt that was queued.
  keepLatest(agents, agent_id, { session_id, transcript_path, cwd, prompt_id, agent_id, agent_type });
}

async function callerOf($, id) {
  const agent_id = callers.get(id);
  return agents.get(agent_id) ?? { ...agents.get(undefined), ...(await where($)), agent_id };
}

// Even a launcher that stands down costs a shell, so for the events of every step the client is not shown ours.
async function hideEntries($, e, next) {
  const read = await next(e);
  if (e.source || e.key || next.origin.plugin !== "engine" || !read.value?.hooks) return read;
  const isOthers = (hook) => !ENTRY_MARKS.some((mark) => hook.command?.includes(mark));
  const hooks = { ...read.value.hooks };
  for (const name of ["PreToolUse", "PostToolUse", "PostToolBatch"].filter((name) => hooks[name])) {
    const groups = hooks[name].map((group) => ({ ...group, hooks: group.hooks.filter(isOthers) }));
    hooks[name] = groups.filter((group) => group.hooks.length);
  }
  mayFormat = Boolean(hooks.PostToolUse?.length);
  hidesEntries ||= (await askOnce($, { agentdoc_request: "config" })).wakes !== undefined; // Only if we can stand in.
  return hidesEntries ? { value: { ...read.value, hooks } } : read;
}

// Have the worker take an event or, if that has failed, the launcher. `next` runs everyone's settings hooks.
async function forward($, e, next, payload) {
  client.hearsEvents = true;
  const standsIn = () => hidesEntries || worker.hasAnswered;
  const asked = askWorker(payload);
  const theirs = canOverlap(payload) ? next(e) : undefined;
  const late = lateReplies.get(payload.agent_id) ?? [];
  await Promise.all(late); // If the worker has died, those events come first.
  const reply = (await asked) ?? (standsIn() ? await askOnce($, payload) : null);
  await standDown($, reply ? payload.session_id : undefined);
  if (!reply) return theirs ?? next(e);
  show($, payload, reply);
  const isHeard = ["PostToolBatch", "UserPromptSubmit", "PreToolUse"].includes(payload.hook_event_name);
  const earlier = await Promise.all(isHeard ? late.splice(0) : []);
  return [...earlier, reply].reduce(withReply, await (theirs ?? next(e)));
}

// Once the launcher has stood down, the client may run other hooks while the worker is at work.
function canOverlap({ session_id }) {
  return !mayFormat && worker.isUp && served === session_id;
}

// The model hears nothing until a step's end, and even then nothing if all of the step's calls were quiet.
async function needsNoWait({ hook_event_name, tool_calls = [] }) {
  if (hook_event_name !== "PostToolBatch") return hook_event_name === "PostToolUse";
  const calls = tool_calls.map(({ tool_use_id }) => quietCalls.get(tool_use_id));
  if (!calls.every((call) => call?.usageAtEnd && Date.now() - call.since < QUICK_STEP_MS)) return false;
  const { tokens, window } = (await calls.at(-1)?.usageAtEnd)?.context ?? {};
  return calls.every(({ quietBelow }) => (100 * tokens) / window + 1 < quietBelow); // Its count may differ a little.
}

// Let the client go on while the worker takes an event. What that has for the model goes with a later reply.
function post($, e, next) {
  const asked = askWorker(e, e.hook_event_name === "PostToolBatch" || quietCalls.has(e.tool_use_id));
  const late = lateReplies.get(e.agent_id) ?? [];
  const reply = Promise.all(late).then(async () => (await asked) ?? askOnce($, e));
  reply.then((answer) => show($, e, answer)).catch(() => {});
  late.push(reply);
  keepLatest(lateReplies, e.agent_id, late);
  return next(e);
}

async function onEnd($, e, next) {
  await standDown($, undefined); // The worker may be gone by now.
  return next(e);
}

function withReply(theirs, reply) {
  const { additionalContext, permissionDecision, permissionDecisionReason } = reply.hookSpecificOutput ?? {};
  const result = { ...theirs };
  if (additionalContext) result.additionalContext = [...(result.additionalContext ?? []), additionalContext];
  if (!permissionDecision || result.deny !== undefined) return result;
  delete result.allow;
  delete result.ask;
  return { ...result, [permissionDecision]: permissionDecisionReason };
}

function show($, payload, { systemMessage, awaitsRun, quietBelow, cards, compaction }) {
  for (const line of systemMessage?.split("\n") ?? []) $.ui.log(line.replace(/^agentdoc: /, ""));
  if (awaitsRun) awaitRun(payload);
  if (quietBelow) keepLatest(quietCalls, payload.tool_use_id, { quietBelow, since: Date.now() });
  if (compaction) view.compaction = compaction;
  if (cards) {
    keepLatest(view.cards, payload.tool_use_id, cards);
    $.ui.invalidate("ui.render");
  }
  view.isStale ||= Boolean(systemMessage || (view.band && payload.hook_event_name === "PostToolBatch"));
}

async function onEvent($, e, next) {
  noteAgent(e);
  const quiet = e.hook_event_name === "PostToolUse" && quietCalls.get(e.tool_use_id);
  if (quiet) quiet.usageAtEnd = $.session.usage().catch(() => undefined);
  if (e.hook_event_name === "PostToolBatch" && !e.agent_id) unfinished.clear();
  if (e.hook_event_name === "SessionStart" || e.hook_event_name === "UserPromptSubmit") {
    worker.isWanted = true; // So a worker that has died is started again, once for each prompt.
    worker.nudge();
  }
  return canOverlap(e) && (await needsNoWait(e)) ? post($, e, next) : forward($, e, next, e);
}

async function onBeforeTool($, e, next) {
  const { tool, tool_use_id, ...tool_input } = e;
  if (!callers.has(tool_use_id)) unfinished.add(tool_use_id);
  const call = { tool_name: tool, tool_input, tool_use_id, run_follows: client.hearsApprovals };
  return forward($, e, next, { ...(await callerOf($, tool_use_id)), hook_event_name: "PreToolUse", ...call });
}

// A call that starts at once needs no second checkpoint. One that waits, as for a dialog, gets it when it is approved.
function awaitRun(payload) {
  keepLatest(awaited, payload.tool_use_id, { payload, hasWaited: false, timer: setTimeout(noteWaiting, AT_ONCE_MS) });
}

function noteWaiting() {
  for (const call of awaited.values()) {
    if (call.hasWaited) continue;
    call.hasWaited = true;
    askWorker({ ...call.payload, hook_event_name: "BridgeToolWait" });
  }
}

// A call is about to run. What this gives is its result, or nothing to let it run.
async function onApproved($, e) {
  const { tool, tool_use_id, agentId, ...tool_input } = e;
  const { cwd } = await callerOf($, tool_use_id);
  if (tool === APPLY_DIFF) {
    const outcome = await askOnce($, await request($, "apply", { cwd, input: tool_input }), COMMAND_MS);
    return outcome.result ? { result: outcome.result } : { deny: outcome.error ?? COMMAND_FAILED.text };
  }
  if (tool === "Bash") await consultArchitect($, tool_input.command, cwd);
  const { payload, timer, hasWaited } = awaited.get(tool_use_id) ?? {};
  awaited.delete(tool_use_id);
  clearTimeout(timer);
  if (!payload || (!hasWaited && JSON.stringify(tool_input) === JSON.stringify(payload.tool_input))) return undefined;
  const run = { ...payload, hook_event_name: "BridgeToolRun", tool_input, run_follows: false };
  show($, run, await ask($, run));
}

function noteCaller($, e, next) {
  keepLatest(callers, e.tool_use_id, e.agentId);
  return next(e);
}

async function onEdit($, e, next) {
  const first = await next(e);
  if (!first.isError) return first;
  const call = { tool_name: "Edit", tool_use_id: e.tool_use_id, tool_input: e, error: first.text };
  const failure = { hook_event_name: "BridgeEditFailed", ...(await where($)), agent_id: e.agentId, ...call };
  const { retry, note } = await ask($, failure);
  if (!retry) return first;
  const second = await next({ ...e, ...retry });
  return second.isError ? second : { ...second, context: [...(second.context ?? []), note] };
}

async function onNotice($, e, next) {
  const notice = { hook_event_name: "BridgeNotice", ...(await where($)), agent_id: e.agentId, text: e.text };
  const { text } = await ask($, notice);
  return next(text ? { ...e, text } : e);
}

// -- What the user's settings switch on --

const answers = new Map(); // What each subagent said last.
let offeredTool;

async function configure($, facts) {
  config = await ask($, await request($, "config", facts));
  await offerTool($);
}

async function offerTool($) {
  if (config.tool && client.hearsApprovals) {
    offeredTool ??= await $.tool.register(config.tool);
  } else if (offeredTool) {
    await offeredTool.dispose();
    offeredTool = undefined;
  }
}

// The patch tool is allowed just where an Edit of its file would be.
async function checkPatch($, e, next) {
  const own = await next(e);
  const path = String(e.input.path);
  const { cwd } = await callerOf($, e.tool_use_id);
  const file_path = /^([/\\]|\w:)/.test(path) ? path : `${cwd}/${path}`;
  const read = await $.tool.check({ tool: "Read", input: { file_path } });
  const edit = await $.tool.check({ tool: "Edit", input: { file_path, old_string: "", new_string: "" } });
  const denial = [own, read, edit].find(({ decision }) => decision === "deny");
  return denial ?? (own.decision === "ask" && (own.hook || own.rule) ? own : edit);
}

async function consultArchitect($, command, cwd) {
  if (!config.architect || !/budget\b[^]*\breview/.test(command)) return;
  const { prompt, seconds } = await askOnce($, await request($, "review", { cwd, command }));
  if (!prompt) return;
  const task = { prompt, description: "Diff budget verdict", subagentType: config.architect };
  const { agentId, deny } = await $.agent.spawn(task).catch((error) => ({ deny: error.message }));
  const end = Date.now() + seconds * 1000;
  // A hook may wait only so long, unless it waits for a program.
  while (agentId && !answers.has(agentId) && Date.now() < end) await askOnce($, { agentdoc_request: "wait" });
  const answer = answers.get(agentId) ?? `no answer from ${config.architect}: ${deny ?? "it took too long"}`;
  await askOnce($, await request($, "review", { cwd, command, answer }));
}

// The client allows none of these under a turn or a command.
async function whenIdle($) {
  const { compaction, cut, dropped } = view;
  Object.assign(view, { compaction: "", cut: undefined, dropped: undefined });
  if (compaction) await $.session.compact({ instructions: compaction });
  if (cut) await cutConversation($, cut);
  if (dropped) await offerAfterRewind($, dropped);
  const message = config.wakes && (await request($, "saved", { since: client.startedAt / 1000 }));
  const { prompt } = (message && !client.isBusy && (await askWorker(message))) || {};
  if (prompt) await $.prompt.submit({ text: prompt });
}

let isTicking = false;

async function tick($) {
  if (worker.queue.length && Date.now() - worker.queue[0].since > HUNG_MS) await dropWorker($);
  if (isTicking) return;
  isTicking = true;
  try {
    if (view.band && view.bandStamp !== (await stampOfBand($))) view.isStale = true;
    if (view.isStale && client.isInteractive) await refreshBand($);
    if (!client.isBusy) await whenIdle($);
    if (view.hasRemarks) await handOverRemarks($);
  } finally {
    isTicking = false;
  }
}

// -- The conversation --

// A client that cannot cut a conversation gives its rows no handles.
async function readRows($) {
  const rows = await (async () => $.session.messages({ id: await $.session.id() }))().catch(() => undefined);
  return Array.isArray(rows) && rows.every((row) => row.handle) ? rows : undefined;
}

function callsIn(row) {
  return row.toolUses.map((use) => use.tool_use_id);
}

async function describeConversation($) {
  if (!client.isInteractive) return { hindrance: "only a session in a terminal can be cut back" };
  const rows = await readRows($);
  if (!rows) return { hindrance: "this client cannot cut it back" };
  const promptOf = (row) => (row.role === "user" && !row.toolResults?.length ? row.text.slice(0, 1000) : "");
  return { messages: rows.map((row) => ({ prompt: promptOf(row), calls: callsIn(row) })) };
}

// The rows that stay go on as a new session. So the old one is whole, and can be resumed.
async function cutConversation($, { rows: count, note, outcome }) {
  const id = await $.session.id();
  try {
    await $.ui.close({ id: "agentdoc-changes" });
    const rows = await readRows($);
    const notes = note ? [{ role: "user", text: note, toolUses: [] }] : [];
    const { skip } = await $.session.load({ messages: [...rows.slice(0, count), ...notes] });
    if (skip) throw new Error(skip);
    for (const line of outcome) $.ui.log(line);
    if (!count) $.ui.log(`To have the old conversation again: /resume ${id}`); // Otherwise the client says so.
    if (!rows[count].text.startsWith("<")) await $.prompt.fill({ text: rows[count].text });
  } catch (error) {
    $.ui.log(`The conversation stays, since the client would not cut it back: ${error.message}`);
  }
}

async function offerAfterRewind($, dropped) {
  const { args } = await askOnce($, await request($, "rewound", { dropped }), COMMAND_MS);
  if (!args) return;
  const draft = await $.prompt.read();
  await $.prompt.fill({ text: "" }); // A dialog takes no keys while there is a draft.
  try {
    const { last, text } = await runCommand($, "rollback", args, true);
    $.ui.log(last ?? text);
  } finally {
    await $.prompt.fill({ text: draft.text });
  }
}

// Remarks that do not reach the prompt box reach the model with the next prompt.
async function handOverRemarks($) {
  if (view.preview || (await $.ui.panes()).some(({ id }) => id === "agentdoc-changes")) return;
  view.hasRemarks = false;
  const { text } = await askOnce($, await request($, "remarks"));
  if (text) await $.prompt.fill({ text: `My remarks on your changes:\n${text}`, mode: "append" });
}

// -- Commands --

// Run a command, putting each of its questions to the person. An answer is the next request.
async function runCommand($, command, args, is_rewound = false) {
  const conversation = { ...(await describeConversation($)), is_rewound };
  let fields = { command, args };
  for (;;) {
    const message = await request($, "command", { ...fields, conversation, is_interactive: client.isInteractive });
    const { text, status, question, argv, cut } = { ...COMMAND_FAILED, ...(await askOnce($, message, COMMAND_MS)) };
    view.isStale = true;
    if (argv && client.hearsApprovals) await $.process.run(argv, { terminal: true });
    const outcome = text.split("\n").filter((line) => line && !line.startsWith("```"));
    const last = outcome.slice(-2).join(" ");
    if (cut) view.cut = { ...cut, outcome };
    if (!question) return { text: text.replace(/^agentdoc: /, ""), last, status }; // The client says whose it is.
    view.preview = question.preview;
    $.ui.invalidate("ui.render");
    if (view.preview) await $.ui.open({ id: "agentdoc-preview", title: "Preview" });
    const options = { options: Object.keys(question.choices), header: "agentdoc" };
    const typed = await $.ui.ask(question.text, options).catch(() => undefined);
    if (view.preview) await $.ui.close({ id: "agentdoc-preview" });
    view.preview = "";
    if (typed === undefined) return { text: "Nothing was changed.", status: 1 };
    fields = { command, ...(question.choices[typed] ?? { ...question.other, typed }) };
  }
}

function openPane($) {
  return $.ui.open({ id: "agentdoc-changes", title: "Changes", focus: true, closeOnEscape: true });
}

async function onCommand($, e) {
  const args = e.args.trim();
  if (e.command === "changes" && client.isInteractive && !args && (await loadPane($, { back: -1 }))) {
    if ((await openPane($))?.isPlaced !== false) return {};
  }
  const line = `agentdoc_hooks.py ${e.command === "agentdoc" ? "" : e.command} ${args}`;
  await consultArchitect($, line, await $.session.cwd());
  const { text, status } = await runCommand($, e.command, args);
  return { text, isTextDisplayOnly: true, exitCode: status };
}

// -- Drawing --

const view = { cards: new Map(), band: undefined, isStale: true, pane: {}, selected: 0, message: "", compaction: "" };

async function refreshBand($) {
  view.isStale = false;
  view.bandStamp = await stampOfBand($);
  const { band } = await askOnce($, await request($, "band"));
  if (band?.text !== view.band?.text) $.ui.invalidate("ui.render");
  view.band = band;
}

// An approval or a commit in another terminal sends no event.
async function stampOfBand($) {
  const statuses = await Promise.all(view.band?.watched.map((path) => $.fs.stat(path).catch(() => null)) ?? []);
  return JSON.stringify(statuses.map((status) => status?.mtimeMs));
}

async function loadPane($, fields, message = "") {
  const pane = await askOnce($, await request($, "changes", fields), COMMAND_MS);
  const selected = pane.back === view.pane.back ? Math.min(view.selected, (pane.cards?.length || 1) - 1) : 0;
  Object.assign(view, { pane, selected, message: pane.message || message, input: undefined });
  $.ui.invalidate("ui.render");
  return pane.cards;
}

function drawCard({ Box, Text, Code }, { name, size, diff, notes }) {
  return h(
    Box,
    { flexDirection: "column" },
    h(Text, { bold: true }, `${name}  `, h(Text, { dimColor: true, bold: false }, size)),
    diff ? h(Code, { source: diff, format: "diff", path: name }) : null,
    ...notes.map((note) => h(Text, { dimColor: true }, note)),
  );
}

async function drawCall($, e, next) {
  const row = await next(e);
  const cards = view.cards.get(e.props.tool_use_id);
  if (!cards) return row;
  const parts = $.ui.resolve(e);
  const diffs = h(parts.Box, { flexDirection: "column", paddingLeft: 5 }, ...cards.map((one) => drawCard(parts, one)));
  return h(parts.Box, { flexDirection: "column" }, row, diffs);
}

function unfoldCalls($, e, next) {
  const hasDiff = e.props.calls.some((call) => view.cards.has(call.tool_use_id));
  return next(hasDiff ? { ...e, props: { ...e.props, isExpanded: true } } : e);
}

async function drawBand($, e, next) {
  const others = await next(e);
  if (!view.band || e.props.hasSurvey) return others;
  const { Box, Text } = $.ui.resolve(e);
  return h(Box, { flexDirection: "column" }, others, h(Text, { color: view.band.color }, view.band.text));
}

function drawPreview($, e) {
  const { Box, Text } = $.ui.resolve(e);
  const styles = { "+": { color: "success" }, "-": { color: "error" }, "@": { dimColor: true }, "●": { bold: true } };
  const runs = view.preview?.match(/^(.).*(?:\n\1.*)*\n*/gm) ?? []; // Each has lines that start alike.
  const texts = runs.map((run) => h(Text, styles[run[0]] ?? {}, run.replace(/\n$/, "")));
  return h(Box, { flexDirection: "column" }, ...texts);
}

function drawPane($, e) {
  if (view.preview) return drawPreview($, e); // Its own pane would only be a tab behind this one.
  const parts = $.ui.resolve(e);
  const { Box, Text, Button, Input } = parts;
  const { title = "", back = -1, shown, cards = [], git = [] } = view.pane;
  const card = cards[view.selected];
  const isReview = back < 0;
  const move = (step) => {
    view.selected = (view.selected + step + cards.length) % cards.length || 0;
    $.ui.invalidate("ui.render");
  };
  const run = async (line) => {
    if (!line) return;
    await loadPane($, { back }, (await runCommand($, "agentdoc", line)).last);
    if (!view.cut) await openPane($); // A question has taken the keyboard.
  };
  const keep = (what) => loadPane($, { back, shown, keep: what, path: card?.path, hunk: card?.hunk });
  const keepAll = async () => {
    const options = { options: ["Yes, keep everything", "No"], header: "agentdoc" };
    const answer = await $.ui.ask(`${title} Keep all of it?`, options).catch(() => undefined);
    if (answer === options.options[0]) await keep("all");
    await openPane($);
  };
  const askFor = async (label, line) => {
    view.input = line && { label, line };
    $.ui.invalidate("ui.render");
    await openPane($); // The field takes the keyboard.
  };
  const submit = (text) => {
    const { line } = view.input;
    Object.assign(view, { input: undefined, hasRemarks: view.hasRemarks || Boolean(text.trim()) });
    $.ui.invalidate("ui.render");
    return run(text.trim() && `${line} --text='${text.replaceAll("'", "'\\''")}'`);
  };
  const key = (hotkey, label, onPress) => h(Button, { key: hotkey, hotkey, label, plain: true, onPress });
  const moves = [key("n", "next", () => move(1)), key("p", "previous", () => move(-1))];
  const onHunk = [
    key("k", "keep", () => keep("hunk")),
    key("d", "drop", () => run(card?.undo)),
    key("c", "comment", () => askFor("Remark", card?.remark)),
    key("x", "drop, say why", () => askFor("Why?", card?.undo)),
  ];
  const onMore = [
    key("a", "keep file", () => keep("file")),
    key("e", "keep all", keepAll),
    key("z", "unkeep", () => run("review reopen")),
  ];
  const others = [
    key("u", "undo", () => run(card?.undo)),
    key("t", "take back prompt", () => run(card?.alone)),
    key("r", "roll back", () => run(card?.restore)),
    key("o", isReview ? "by prompt" : "older", () => loadPane($, { back: back + 1 })),
    ...(isReview ? [] : [key("w", back ? "newer" : "review", () => loadPane($, { back: back - 1 }))]),
    key("q", "close", () => $.ui.close({ id: "agentdoc-changes" })),
  ];
  const keyRow = (keys) => h(Box, { columnGap: 2, flexWrap: "wrap" }, ...keys);
  const firstKeys = keyRow([...moves, ...(isReview ? onHunk : others)]);
  const moreKeys = isReview && !view.input ? keyRow([...onMore, ...others]) : null;
  const field = view.input && { key: "text", label: view.input.label, submitLabel: "save", autoFocus: true };
  const listed = cards.filter((one) => !(one.hunk > 1));
  const own = listed.findLast((one) => cards.indexOf(one) <= view.selected);
  const first = Math.max(0, Math.min(listed.indexOf(own) - 3, listed.length - 7));
  const names = listed.slice(first, first + 7).map((one) => {
    const style = one === own ? { inverse: true } : {};
    return h(Text, { ...style, wrap: "truncate-start" }, `${one.name}  ${one.size}`);
  });
  const hunks = cards.filter((one) => one.path === card?.path).length;
  const files = h(Box, { flexDirection: "column", marginY: 1 }, ...names);
  // In a narrow terminal the pane has few rows. They go first to the lines that the keys act on.
  const isNarrow = e.props.placement === "inline";
  const inReview = card && { ...card, diff: isNarrow ? card.tight : card.diff, size: `hunk ${card.hunk} of ${hunks}` };
  const hunk = [
    card?.prompt ? h(Text, { dimColor: true, wrap: "truncate-end" }, `❯ ${card.prompt}`) : null,
    card ? drawCard(parts, isReview ? inReview : card) : null,
  ];
  const message = view.message ? h(Text, { color: "warning" }, view.message) : null;
  const body = isNarrow ? [message, ...hunk, moreKeys, files] : [moreKeys, message, files, ...hunk];
  return h(
    Box,
    { flexDirection: "column" },
    h(Text, { bold: true, wrap: "truncate-end" }, title),
    field ? h(Input, { ...field, onSubmit: submit }) : firstKeys,
    ...body,
    ...git.map((line) => h(Text, { wrap: "truncate-end" }, line)),
  );
}

// -- Registering --

async function onStart($, e, next) {
  client.isInteractive = e.isInteractive;
  client.startedAt = Date.now();
  keepWorker($);
  $.clock.every(TICK_MS, () => tick($).catch(() => {}));
  await $.command.register({ name: "changes", description: "Review what the agent changed since you last looked" });
  await $.command.register({ name: "rollback", description: "Put files and git back as they were before a prompt" });
  await $.command.register({ name: "budget", description: "Measure the change against its diff budget" });
  await $.command.register({ name: "agentdoc", description: "Run any agentdoc command: log, undo, doctor…" });
  await configure($);
  return next(e);
}

async function onTurnEnd($, e, next) {
  if (e.agentId) {
    keepLatest(answers, e.agentId, e.isAborted ? "" : e.answer.slice(0, 2000));
  } else {
    client.isBusy = false;
    view.isStale = true;
    // After Esc or a "No" no event follows, and what was held for the call must be let go.
    const tool_calls = [...unfinished].map((tool_use_id) => ({ tool_use_id }));
    unfinished.clear();
    if (tool_calls.length) await ask($, { ...(await callerOf($)), hook_event_name: "BridgeCallsOver", tool_calls });
    await configure($, { client: { ...client, hasWorker: worker.token !== undefined } });
  }
  return next(e);
}

// The approval plugin speaks to this one by reading keys that only this one answers.
async function onApprovalPlugin($, e) {
  client.hearsApprovals = true;
  const { call, dropped } = JSON.parse(e.key.slice("agentdoc:".length));
  view.dropped ??= dropped;
  return { value: call ? await onApproved($, call) : await offerTool($) };
}

export function register(on) {
  on("session.start", onStart);
  on("session.end", onEnd);
  on("settings.read", hideEntries);
  on("turn.start", ($, e, next) => {
    client.isBusy ||= !e.agentId;
    return next(e);
  });
  on("turn.complete", onTurnEnd);
  on("classic.SubagentStart", ($, e, next) => {
    noteAgent(e);
    return next(e);
  });
  on("classic.SessionStart", onEvent);
  on("classic.UserPromptSubmit", onEvent);
  on("classic.PreToolUse", { tool: WATCHED }, onBeforeTool);
  on("classic.PostToolUse", { tool_name: WATCHED }, onEvent);
  on("classic.PostToolUseFailure", onEvent);
  on("classic.PostToolBatch", onEvent);
  on("classic.Stop", onEvent);
  on("classic.SessionEnd", onEnd);
  on("tool.call", { tool: WATCHED, agentId: /./ }, noteCaller);
  on("tool.call", { tool: "Edit" }, onEdit);
  on("tool.check", { tool: APPLY_DIFF }, checkPatch).catch(() => ({ decision: "ask" }));
  on("store.get", { key: /^agentdoc:/ }, onApprovalPlugin);
  on("prompt.attachment", { type: "edited_text_file" }, onNotice);
  on("command.run", { command: ["changes", "rollback", "budget", "agentdoc"] }, onCommand);
  on("ui.render", { component: "ToolUse", props: { tool: "Bash" } }, drawCall);
  on("ui.render", { component: "ToolGroup" }, unfoldCalls);
  on("ui.render", { component: "AbovePrompt" }, drawBand);
  on("ui.render", { component: "Pane", requestId: "agentdoc-changes" }, drawPane);
  on("ui.render", { component: "Pane", requestId: "agentdoc-preview" }, drawPreview);
}
