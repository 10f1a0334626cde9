// Written by agentdoc_hooks.py. It tells the agentdoc plugin of an approval, and of a rewind.
const WATCHED = /^(?!(?:Agent|AskUserQuestion|BashOutput|CronCreate|CronDelete|CronList|Edit|EnterPlanMode|ExitPlanMode|Glob|Grep|KillShell|LS|LSP|ListMcpResourcesTool|MultiEdit|NotebookEdit|NotebookRead|Read|ReadMcpResourceTool|ScheduleWakeup|SendMessage|StructuredOutput|Task|TaskCreate|TaskGet|TaskList|TaskOutput|TaskStop|TaskUpdate|TodoRead|TodoWrite|ToolSearch|WebFetch|WebSearch|Write)$).+/;

function tell($, news) {
  return $.store.get("agentdoc:" + JSON.stringify(news));
}

async function greet($, e, next) {
  await tell($, {});
  return next(e);
}

async function onLoad($, e, next) {
  const isRewind = e.messages && e.id === (await $.session.id());
  const rows = isRewind ? await $.session.messages({ id: e.id }) : [];
  const result = await next(e);
  const dropped = rows.slice?.(e.messages?.length).flatMap((row) => row.toolUses.map((use) => use.tool_use_id));
  if (dropped?.length && !result.skip) await tell($, { dropped });
  return result;
}

export function register(on) {
  on("session.start", greet);
  on("turn.start", greet);
  on("session.load", onLoad);
  on("tool.run", { tool: WATCHED }, async ($, e, next) => (await tell($, { call: e })) ?? next(e));
}
