"""Small OpenDRIVE maps whose shapes can be worked out by hand."""

import math


def lane(lane_id, kind="driving", width='a="4"', mark="none", link=""):
    return f"""<lane id="{lane_id}" type="{kind}"><link>{link}</link><width sOffset="0" {width}/>
        <roadMark sOffset="0" type="{mark}"/></lane>"""


def section(*lanes, s=0, mark="none"):
    sides = {"left": "", "right": ""}
    for text in lanes:
        sides["right" if text.startswith('<lane id="-') else "left"] += text
    return f"""<laneSection s="{s}"><left>{sides["left"]}</left>
        <center><lane id="0" type="none"><roadMark sOffset="0" type="{mark}"/></lane></center>
        <right>{sides["right"]}</right></laneSection>"""


def road(lanes, length=50, curve="<line/>", start=(0, 0, 0), more="", road_id=1, **attributes):
    x, y, heading = start
    others = " ".join(f'{name}="{value}"' for name, value in attributes.items())
    return f"""<road id="{road_id}" length="{length}" {others}><planView>
        <geometry s="0" x="{x}" y="{y}" hdg="{heading}" length="{length}">{curve}</geometry>
        </planView><lanes>{lanes}</lanes>{more}</road>"""


def opendrive(*parts):
    return f"<OpenDRIVE><header/>{''.join(parts)}</OpenDRIVE>"


def fork(y=0):
    """Road 1 runs 50 m along x to a traffic light and a crossing. From there road 2 goes straight
    on to road 4, which points back, and road 3 turns right on a circle of 10 m."""
    crossing = f"""<objects><object type="crosswalk" s="47" t="2" hdg="{math.pi / 2}" length="12"
        width="3"/></objects><signals><signal id="9" type="1000001" s="50" t="-5" orientation="+">
        <validity fromLane="0" toLane="0"/></signal></signals>"""
    governed = """<signals><signalReference id="9" s="2" t="0" orientation="-">
        <validity fromLane="-1" toLane="-1"/></signalReference></signals>"""
    onward = '<link><successor elementType="road" elementId="4" contactPoint="end"/></link>'
    lanes = lane(2), lane(1, mark="broken"), lane(-1, mark="curb"), lane(-2, "sidewalk", 'a="2"')
    straight_on = section(lane(-1, link='<successor id="1"/>'))
    right_turn = section(lane(-1)), 5 * math.pi, '<arc curvature="-0.1"/>'
    connections = "".join(
        f"""<connection incomingRoad="1" connectingRoad="{other}" contactPoint="start">
        <laneLink from="-1" to="-1"/></connection>"""
        for other in (2, 3)
    )
    return opendrive(
        road(section(*lanes, mark="solid"), start=(0, y, 0), more=crossing),
        road(straight_on, 20, start=(50, y, 0), more=onward + governed, road_id=2, junction=7),
        road(*right_turn, (50, y, 0), governed, road_id=3, junction=7),
        road(section(lane(1)), 30, start=(100, y, math.pi), road_id=4),
        f'<junction id="7">{connections}</junction>',
    )
